// Linear layers in fp32 or bf16, whose weights may change and are therefore packed for each pass.
#pragma once

#include <vector>

#include "packed.h"

namespace gf {

// A contiguous [outputs, inputs] weight and its bias, which may be null. Or their gradients.
template <class T>
struct WeightAndBias {
  T *weight, *bias;
};

// Linear layers of one shape that share their input, such as q_proj, k_proj and v_proj. Their
// outputs are concatenated in each row. Both widths are multiples of kPanel.
template <class T>
struct Linears {
  Index inputs, outputs;
  std::vector<WeightAndBias<T>> members;

  Index all_outputs() const { return outputs * static_cast<Index>(members.size()); }
};

enum class Pass { kForward, kBackward };

// The floats of memory that pack_linears needs.
Index packed_size(const Linears<const float>& linears, Format format);

// Packs each set of layers as one matrix, from the inputs to all outputs. For the backward pass, it
// packs the transpose. The sets are stored one after another in `memory`.
std::vector<Packed> pack_linears(const std::vector<Linears<const float>>& sets, Format format,
                                 Pass pass, float* memory, Team& team);

// Writes the gradients that are not null, or accumulates them if `adds`. The result does not depend
// on the team's size.
void weight_gradients(const Linears<float>& gradients, bool adds, Format format, Index rows,
                      const float* x, const float* grad_out, Team& team);

// Whether a linear layer is so small that the steps around its matmul take longer than the matmul.
bool linear_is_narrow(Index inputs, Index outputs);

// Whether these kernels beat torch's on a matmul of this shape, in the same format.
bool linear_is_faster(Index inputs, Index outputs, Format format);

}  // namespace gf
