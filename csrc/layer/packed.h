// Matmuls with packed weights. linear.h packs them for one pass, and
// graphormer_fast/frozen/packing.py once for a frozen model.
#pragma once

#include <cstdint>

#include "../attention/attention.h"

namespace gf {

// What a 32-bit word of weights holds: the values of one output for 1, 2 or 4 inputs in a row.
//
// Integers are scaled per output and input, and the inputs per row. Limits keep their sums exact:
// - int16: a row of weights, and one of inputs, has a norm below sqrt(2^31).
// - small int8, for AVX2: in two words that follow each other, any subset of the four weights in
//   the same halves sums to at most 128 in size. Times inputs up to 255, that fits 16 bits.
enum class Format { kFp32, kBf16, kInt16, kInt8, kSmallInt8 };

constexpr bool holds_integers(Format format) { return format >= Format::kInt16; }

constexpr Index values_per_word(Format format) {
  return format == Format::kFp32 ? 1 : format >= Format::kInt8 ? 4 : 2;
}

enum class Activation { kNone, kGelu, kGeluTanh, kRelu, kSilu, kTanh };

// Outputs per panel. Both widths of a weight matrix are padded with zeros to a multiple of it.
constexpr Index kPanel = 16;
constexpr Index kMaxPackedInputs = 1 << 16;

// A weight matrix has a multiple of this many inputs, which is four words in bf16.
constexpr Index kDepthStep = 8;

constexpr Index round_up(Index value, Index step) { return ceil_div(value, step) * step; }
constexpr Index padded(Index width) { return round_up(width, kPanel); }

struct Packed {
  Format format;
  Index outputs, inputs;
  const std::uint32_t* words;   // [outputs / kPanel, depth, kPanel], for every instruction set
  const float* bias = nullptr;  // [outputs], or null
  // [outputs], for integers: the value of an integer weight of 1, and the sum of a row's weights.
  const float *scale = nullptr, *sum = nullptr;
  const float* input_scale = nullptr;  // [inputs], for integers: multiplies x before it is rounded

  Index depth() const { return inputs / values_per_word(format); }

  Packed slice(Index first, Index count) const {
    const auto moved = [&](const float* all) { return all ? all + first : nullptr; };
    Packed part = *this;
    part.outputs = count, part.words += first * depth();
    part.bias = moved(bias), part.scale = moved(scale), part.sum = moved(sum);
    return part;
  }
};

// out = activation(x @ weights^T + bias)
struct Matmul {
  Packed weights;
  Index rows;
  Rows<const float> x;
  Rows<float> out;
  bool adds = false;  // accumulate into `out`, and leave out the bias
  Activation activation = Activation::kNone;
  // If set, replaces x: its rows in fp32 or bf16, packed like the rows of a weight matrix.
  const std::uint32_t* x_panels = nullptr;
};

// A row's result depends neither on the other rows nor on the team's size.
void multiply(const Matmul& matmul, Team& team);

// Whether the active instruction set computes the dot product of two words in one instruction.
bool has_dot_instruction(Format format);

}  // namespace gf
