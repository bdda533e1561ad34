// This folder's SIMD kernels, compiled once per instruction set.
#pragma once

#include "../simd/isa.h"
#include "packed.h"
#include "rowwise.h"

namespace gf {

// A [rows, columns] fp32 matrix that is to be packed into panels of `depth` words.
struct Packing {
  Format format;
  Index rows, columns;
  Rows<const float> from;
  std::uint32_t* to;
  Index depth;
  float* sums = nullptr;  // pack_columns adds each column's sum to these
};

// How a row of inputs is quantised: value = zero + unit * integer.
struct RowScale {
  float unit, zero;
};

// One block of a matmul, with its inputs already cast to the format of the weights.
struct MatmulBlock {
  Matmul matmul;
  Rows<const std::uint32_t> x;
  const RowScale* scales;
};

struct LayerKernels {
  bool (*has_dot_instruction)(Format);
  // Packs a matrix whose rows are the outputs. Both sizes are multiples of kPanel.
  void (*pack_rows)(const Packing&);
  // Packs a matrix whose columns are the outputs, with zeros up to a multiple of kDepthStep rows.
  void (*pack_columns)(const Packing&);
  void (*cast_rows)(const Packed&, Index rows, Rows<const float> x, Rows<std::uint32_t> to,
                    RowScale* scales);
  void (*multiply_block)(const MatmulBlock&);
  void (*add_norm_forward)(const AddNorm&, Index begin, Index end);
  void (*add_norm_backward)(const AddNorm&, const AddNormGradients&, Index begin, Index end);
  void (*gelu)(const Gelu&, Index begin, Index end);
  void (*scale_shift)(const ScaleShift&, Index begin, Index end);
};

inline const LayerKernels& layer_kernels() { return kernels_for<LayerKernels>(active_isa()); }

}  // namespace gf
