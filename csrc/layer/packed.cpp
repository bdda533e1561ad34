// Cuts a matmul into blocks and shares them among threads. simd/matmul.h has the arithmetic.
#include "packed.h"

#include <algorithm>
#include <numeric>

#include "../base/scratch.h"
#include "kernels.h"

namespace gf {
namespace {

// A block's inputs stay in the second-level cache while all panels pass.
constexpr Index kMaxBlockWords = 80 << 10;
// Multiples of every instruction set's tile, which has 4, 6 or 8 rows and 1 or 3 panels.
constexpr Index kRowStep = 24, kColumnStep = 3 * kPanel;
// This many multiplications of words take about as long as waking a thread.
constexpr Index kMinThreadedWork = 1 << 20;
constexpr Index kMaxStreamRows = 64;

// AVX-512 has tiles only for the formats that it multiplies with one instruction.
const LayerKernels& kernels_of(Format format) {
  const bool as_avx2 =
      active_isa().lanes == 16 && format != Format::kFp32 && !has_dot_instruction(format);
  return as_avx2 ? kernels_for<LayerKernels>({"avx2", 8}) : layer_kernels();
}

}  // namespace

bool has_dot_instruction(Format format) { return layer_kernels().has_dot_instruction(format); }

void multiply(const Matmul& p, Team& team) {
  const Packed& weights = p.weights;
  const LayerKernels& kernels = kernels_of(weights.format);
  const Index rows = p.rows, depth = weights.depth(), pitch = padded(depth) + kPanel;
  const Index step = p.x_panels ? std::lcm(kRowStep, kPanel) : kRowStep;
  const Index most_rows = std::max(kMaxBlockWords / depth / step, Index{1}) * step;
  const Index height = round_up(ceil_div(rows, ceil_div(rows, most_rows)), step);
  const Index row_blocks = ceil_div(rows, height);
  // Reading the weights costs about as much as multiplying 8 rows.
  const bool shared = team.size() > 1 && (rows + 8) * depth * weights.outputs >= kMinThreadedWork;
  // With few rows the matmul is memory-bound, and one long stream per thread reads fastest.
  const Index tasks = team.size() * (rows <= kMaxStreamRows ? 1 : 4);
  const Index parts = shared ? ceil_div(tasks, row_blocks) : 1;
  const Index width = round_up(ceil_div(weights.outputs, parts), kColumnStep);
  const Index column_blocks = ceil_div(weights.outputs, width);

  const auto block = [&](Index b) {
    const Index row = b / column_blocks * height, column = b % column_blocks * width;
    Matmul part = p;
    part.weights = weights.slice(column, std::min(width, weights.outputs - column));
    part.rows = std::min(height, rows - row);
    part.out.data += row * p.out.stride + column;
    if (p.x_panels) return kernels.multiply_block({part, {p.x_panels + row * depth, 0}, nullptr});
    const Rows<const float> x{p.x.data + row * p.x.stride, p.x.stride};
    if (weights.format == Format::kFp32) {
      const auto* const words = reinterpret_cast<const std::uint32_t*>(x.data);
      return kernels.multiply_block({part, {words, x.stride}, nullptr});
    }
    // Each block casts its own rows. Repeating that costs less than a barrier would.
    const Scratch scratch(height * (pitch * sizeof(std::uint32_t) + sizeof(RowScale)));
    auto* const words = static_cast<std::uint32_t*>(scratch.data());
    auto* const scales = reinterpret_cast<RowScale*>(words + height * pitch);
    kernels.cast_rows(weights, part.rows, x, {words, pitch}, scales);
    kernels.multiply_block({part, {words, pitch}, scales});
  };
  if (shared) return team.run(row_blocks * column_blocks, block);
  for (Index b = 0; b < row_blocks; ++b) block(b);
}

}  // namespace gf
