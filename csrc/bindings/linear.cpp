// Bindings of one linear layer in fp32. Python allocates its outputs.
#include "../layer/linear.h"

#include "../base/scratch.h"
#include "formats.h"

namespace gf::bindings {
namespace {

Linears<const float> read_linear(const Array& x, const Array& weight) {
  check<float>(x, "x", {kAny, kAny});
  require(x.shape(0) > 0, "there must be a row");
  const float* const data = input<float>(weight, "weight", {kAny, x.shape(1)});
  return {weight.shape(1), weight.shape(0), {{data, nullptr}}};
}

void apply(const Linears<const float>& linear, Pass pass, Index rows, const float* x, float* out,
           Team& team) {
  const Scratch memory(sizeof(float) * packed_size(linear, Format::kFp32));
  const Packed packed =
      pack_linears({linear}, Format::kFp32, pass, static_cast<float*>(memory.data()), team)[0];
  multiply({packed, rows, {x, packed.inputs}, {out, packed.outputs}}, team);
}

void forward(const Array& x, const Array& weight, const Optional& bias, const Array& out,
             int threads) {
  Linears<const float> p = read_linear(x, weight);
  const Index rows = x.shape(0);
  if (bias) p.members[0].bias = input<float>(*bias, "bias", {p.outputs});
  const float* const from = input<float>(x, "x", {rows, p.inputs});
  float* const to = output<float>(out, "out", {rows, p.outputs});
  without_gil(threads, [&](Team& team) { apply(p, Pass::kForward, rows, from, to, team); });
}

void backward(const Array& x, const Array& weight, const Array& grad_out, const Optional& grad_x,
              const Optional& grad_weight, const Optional& grad_bias, int threads) {
  const Linears<const float> p = read_linear(x, weight);
  const Index rows = x.shape(0);
  const float* const inputs = input<float>(x, "x", {rows, p.inputs});
  const float* const from = input<float>(grad_out, "grad_out", {rows, p.outputs});
  float* const to = grad_x ? output<float>(*grad_x, "grad_x", {rows, p.inputs}) : nullptr;
  const WeightAndBias<float> sums{
      grad_weight ? output<float>(*grad_weight, "grad_weight", {p.outputs, p.inputs}) : nullptr,
      grad_bias ? output<float>(*grad_bias, "grad_bias", {p.outputs}) : nullptr};
  without_gil(threads, [&](Team& team) {
    if (to) apply(p, Pass::kBackward, rows, from, to, team);
    weight_gradients({p.inputs, p.outputs, {sums}}, false, Format::kFp32, rows, inputs, from, team);
  });
}

}  // namespace

void bind_linear(py::module_& module) {
  module.attr("PANEL") = kPanel;
  module.def(
      "has_dot_instruction",
      [](const std::string& format) { return has_dot_instruction(format_named(format)); },
      "format"_a);
  module.def("linear_is_narrow", linear_is_narrow, "inputs"_a, "outputs"_a);
  module.def(
      "linear_is_faster",
      [](Index inputs, Index outputs, const std::string& format) {
        return linear_is_faster(inputs, outputs, format_named(format));
      },
      "inputs"_a, "outputs"_a, "format"_a = "fp32");
  module.def("linear_forward", forward, "x"_a, "weight"_a, "bias"_a, "out"_a, "threads"_a);
  module.def("linear_backward", backward, "x"_a, "weight"_a, "grad_out"_a, "grad_x"_a,
             "grad_weight"_a, "grad_bias"_a, "threads"_a);
}

}  // namespace gf::bindings
