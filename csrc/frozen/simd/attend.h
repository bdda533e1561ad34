// Attention without transposes: the weights are ordered so that q, k and v have heads in the lanes.
#pragma once

#include "../../attention/simd/forward.h"

namespace gf::GF_NAMESPACE::frozen {

// A line is a vector for each dim: of one query, or with kPaired of two, a half each.
template <class Id, bool kPaired>
void attend_with(const FoldedTask& t) {
  constexpr Index kRows = kPaired ? 2 : 1, kStrip = kPaired ? 4 : 12, kKeys = 48;
  const Index dim = t.dim, key_step = even_block(t.keys, kKeys, kTileColumns);
  const Scratch scratch(sizeof(Vec) * dim * (kStrip + kPaired * (kStrip + 2 * t.keys)));
  Vec* const sums = static_cast<Vec*>(scratch.data());
  // `count` lines of `step` tokens each, starting at token `first` of `end`. Paired tokens are
  // copied to the scratch memory, from line `spare` on.
  const auto lines_of = [&](Rows<const float> rows, Index first, Index count, Index step, Index end,
                            Index spare) GF_LAMBDA {
    if constexpr (!kPaired) {
      return Operand{reinterpret_cast<const Vec*>(rows.data + first * rows.stride),
                     rows.stride / kLanes, t.group / kLanes};
    }
    Vec* to = sums + spare * dim;
    for (Index token = first; token < first + count * step; token += step) {
      const float* const low = rows.data + token * rows.stride;
      const float* const high = step == 2 && token + 1 < end ? low + rows.stride : low;
      for (Index at = 0; at < dim * kHalf; at += kHalf) *to++ = load_halves(low + at, high + at);
    }
    return Operand{sums + spare * dim, dim, 1};
  };
  const Operand k = lines_of(t.k, 0, t.keys, 1, t.keys, 2 * kStrip);
  const Operand v = lines_of(t.v, 0, t.keys, 1, t.keys, 2 * kStrip + t.keys);

  Vec scores[kStrip * kKeys], row_max[kStrip], row_sum[kStrip], decay[kStrip];
  for (Index row = 0; row < t.queries; row += kRows * kStrip) {
    const Index rows = std::min(kRows * kStrip, t.queries - row), lines = ceil_div(rows, kRows);
    const Operand q = lines_of(t.q, row, lines, kRows, t.queries, kStrip);
    for (Index r = 0; r < lines; ++r) {
      // A finite floor makes every masked weight exp(-inf), never exp(NaN).
      row_max[r] = splat(std::numeric_limits<float>::lowest());
      row_sum[r] = Vec{};
    }
    for (Index key = 0; key < t.keys; key += key_step) {
      const Index keys = std::min(key_step, t.keys - key);
      const PlusTable<Id> bias{static_cast<const Id*>(t.ids) + row * t.keys + key, t.keys,
                               t.table.data, t.table.stride};
      const Operand block{k.data + key * k.outer, k.outer, k.inner};
      if constexpr (kPaired) {
        multiply(lines, keys, dim, q, block, PlusTableInPairs<Id>{bias, rows - 1}, scores, keys);
      } else {
        multiply(lines, keys, dim, q, block, bias, scores, keys);
      }
      for (Index r = 0; r < lines; ++r) {
        decay[r] = softmax_step<false>(scores + r * keys, keys, key == 0, row_max[r], row_sum[r],
                                       Bits{}, 0);
      }
      const Operand weights{scores, keys, 1}, values{v.data + key * v.outer, v.inner, v.outer};
      if (key == 0) {
        multiply(lines, dim, keys, weights, values, PlusNothing{}, sums, dim);
      } else {
        multiply(lines, dim, keys, weights, values, PlusScaledRows{sums, dim, decay}, sums, dim);
      }
    }
    for (Index r = 0; r < lines; ++r) {
      const Vec share = row_sum[r] == 0.0f ? Vec{} : 1.0f / row_sum[r];
      float* const out = t.out.data + (row + r * kRows) * t.out.stride;
      float* const second = r * kRows + 1 < rows ? out + t.out.stride : out;
      for (Index d = 0, at = 0, group = t.group; d < dim; ++d, at += group) {
        const Vec attended = sums[r * dim + d] * share;
        if constexpr (kPaired) {
          store(second + at, load<Half>(half_of(attended, 1)));
          store(out + at, load<Half>(half_of(attended, 0)));
        } else {
          store(out + at, attended);
        }
      }
    }
  }
}

template <bool kPaired = kLanes == 16>
void attend_folded(const FoldedTask& t) {
  if (kPaired && !pairs_queries(t.group, kLanes)) return attend_folded<false>(t);
  (t.wide_ids ? attend_with<std::int32_t, kPaired> : attend_with<std::uint16_t, kPaired>)(t);
}

}  // namespace gf::GF_NAMESPACE::frozen
