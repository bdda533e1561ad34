#include "linear.h"

#include <algorithm>

#include "../base/errors.h"
#include "../base/scratch.h"
#include "../simd/x86.h"
#include "kernels.h"

namespace gf {
namespace {

// BLAS libraries are tuned for large matrices, and pay for that below this many weights.
constexpr Index kMaxNarrowWeights = 256 * 256;
// A weight's gradient is summed over blocks of tokens that fill this many words. That bounds the
// memory, and the rounding error of a running sum.
constexpr Index kMaxGradientDepth = 512;
constexpr Index kMinThreadedFloats = 1 << 17;

// Packs matrices whose outputs are their rows, or else their columns.
void pack_all(const std::vector<Packing>& matrices, bool by_rows, Team& team) {
  const auto kernel = by_rows ? layer_kernels().pack_rows : layer_kernels().pack_columns;
  Index floats = 0;
  for (const Packing& p : matrices) floats += p.rows * p.columns;
  const Index parts = floats < kMinThreadedFloats ? 1 : team.size();
  const auto share = [&](Index part) {
    for (Packing p : matrices) {
      Index& outputs = by_rows ? p.rows : p.columns;
      const Index first = outputs / kPanel * part / parts * kPanel;
      outputs = outputs / kPanel * (part + 1) / parts * kPanel - first;
      p.from.data += by_rows ? first * p.from.stride : first;
      p.to += first * p.depth;
      if (p.sums) p.sums += first;
      kernel(p);
    }
  };
  team.run(parts, share);
}

template <class T>
void check_shapes(const Linears<T>& linears, Format format) {
  require(format == Format::kFp32 || format == Format::kBf16, "training is in fp32 or bf16");
  for (const Index width : {linears.inputs, linears.outputs}) {
    require(width > 0 && width % kPanel == 0, "widths must be multiples of ", kPanel);
  }
}

// On AMD's processors, torch's MKL leaves AVX-512 unused and there is no AMX for its oneDNN.
bool is_amd_with_avx512() {
#if defined(__x86_64__)
  return x86_features().amd && active_isa().lanes == 16;
#else
  return false;
#endif
}

}  // namespace

Index packed_size(const Linears<const float>& linears, Format format) {
  return linears.all_outputs() * (linears.inputs / values_per_word(format) + 1);
}

std::vector<Packed> pack_linears(const std::vector<Linears<const float>>& sets, Format format,
                                 Pass pass, float* memory, Team& team) {
  const bool forward = pass == Pass::kForward;
  std::vector<Packed> packed;
  std::vector<Packing> matrices;
  for (const Linears<const float>& set : sets) {
    check_shapes(set, format);
    const Index all = set.all_outputs();
    float* bias = memory;
    auto* words = reinterpret_cast<std::uint32_t*>(memory + all);
    packed.push_back(forward ? Packed{format, all, set.inputs, words, bias}
                             : Packed{format, set.inputs, all, words});
    const Index depth = packed.back().depth();
    for (const WeightAndBias<const float>& linear : set.members) {
      matrices.push_back(
          {format, set.outputs, set.inputs, {linear.weight, set.inputs}, words, depth});
      words += set.outputs * (forward ? depth : kPanel / values_per_word(format));
      bias = linear.bias ? std::copy_n(linear.bias, set.outputs, bias)
                         : std::fill_n(bias, set.outputs, 0.0f);
    }
    memory += packed_size(set, format);
  }
  pack_all(matrices, forward, team);
  return packed;
}

void weight_gradients(const Linears<float>& g, bool adds, Format format, Index rows, const float* x,
                      const float* grad_out, Team& team) {
  check_shapes(g, format);
  const Index per_word = values_per_word(format), all = g.all_outputs();
  const Index step =
      round_up(ceil_div(rows, ceil_div(rows, kMaxGradientDepth * per_word)), kDepthStep);
  const Scratch scratch(sizeof(float) * (g.inputs + all) * step / per_word);
  for (const WeightAndBias<float>& linear : g.members) {
    if (linear.bias && !adds) std::fill_n(linear.bias, g.outputs, 0.0f);
  }
  for (Index first = 0; first < rows; first += step) {
    // grad_weight = grad_out^T @ x, so x is packed as the weights and grad_out's columns as the
    // rows.
    const Index count = std::min(step, rows - first);
    auto* const words = static_cast<std::uint32_t*>(scratch.data());
    const Packed tokens{format, g.inputs, round_up(count, kDepthStep), words};
    const Index depth = tokens.depth();
    std::vector<Packing> matrices;
    std::vector<Matmul> matmuls;
    for (Index column = 0; column < all; column += g.outputs) {
      const WeightAndBias<float>& linear = g.members[column / g.outputs];
      std::uint32_t* const panels = words + (g.inputs + column) * depth;
      const Rows<const float> from{grad_out + first * all + column, all};
      if (linear.weight || linear.bias) {
        matrices.push_back({format, count, g.outputs, from, panels, depth, linear.bias});
      }
      if (!linear.weight) continue;
      matmuls.push_back({tokens, g.outputs, {}, {linear.weight, g.inputs}, adds || first > 0});
      matmuls.back().x_panels = panels;
    }
    if (!matmuls.empty()) {
      matrices.push_back({format, count, g.inputs, {x + first * g.inputs, g.inputs}, words, depth});
    }
    pack_all(matrices, false, team);
    for (const Matmul& matmul : matmuls) multiply(matmul, team);
  }
}

bool linear_is_narrow(Index inputs, Index outputs) {
  return outputs <= 0 || inputs <= kMaxNarrowWeights / outputs;
}

bool linear_is_faster(Index inputs, Index outputs, Format format) {
  if (inputs <= 0 || outputs <= 0 || inputs % kPanel || outputs % kPanel) return false;
  if (format != Format::kFp32) return has_dot_instruction(format) && is_amd_with_avx512();
  return active_isa().lanes >= 8 && (linear_is_narrow(inputs, outputs) || is_amd_with_avx512());
}

}  // namespace gf
