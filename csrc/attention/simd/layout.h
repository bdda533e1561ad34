// Converts between torch's [token, head, dim] and the kernels' [token, dim] vectors of heads.
#pragma once

#include "../../simd/dropout.h"
#include "halves.h"

namespace gf::GF_NAMESPACE {

// Four dims at a time. Where 4 does not divide dim, the last step overlaps the one before.
// The heads for the upper half of the lanes start `upper` floats after the others.
GF_INLINE void pack_token(const float* from, Index dim, Index upper, float scale, Vec* to) {
  const auto step = [&](Index d) GF_LAMBDA {
    Vec v[4];
    GF_UNROLL
    for (int i = 0; i < 4; ++i) v[i] = load_quads(from + i * dim + d, 4 * dim, upper);
    transpose_quads(v);
    GF_UNROLL
    for (int i = 0; i < 4; ++i) to[d + i] = v[i] * scale;
  };
  if (dim < 4) {
    for (Index d = 0; d < dim; ++d) {
      for (int h = 0; h < kLanes; ++h)
        to[d][h] = scale * from[h / kHalf * upper + h % kHalf * dim + d];
    }
    return;
  }
  for (Index d = 0; d + 4 < dim; d += 4) step(d);
  step(dim - 4);
}

GF_INLINE void unpack_token(const Vec* from, Index dim, Index upper, Vec factor, float* to) {
  const auto step = [&](Index d) GF_LAMBDA {
    Vec v[4];
    GF_UNROLL
    for (int i = 0; i < 4; ++i) v[i] = from[d + i] * factor;
    transpose_quads(v);
    GF_UNROLL
    for (int i = 0; i < 4; ++i) store_quads(to + i * dim + d, 4 * dim, upper, v[i]);
  };
  if (dim < 4) {
    for (Index d = 0; d < dim; ++d) {
      for (int h = kLanes; h--;)
        to[h / kHalf * upper + h % kHalf * dim + d] = from[d][h] * factor[h];
    }
    return;
  }
  for (Index d = 0; d + 4 < dim; d += 4) step(d);
  step(dim - 4);
}

// Calls body(dim), compiled separately for each preset's head dim.
template <class Body>
GF_INLINE void with_known_dim(Index dim, const Body& body) {
  switch (dim) {
    case 10:
      return body(10);
    case 16:
      return body(16);
    case 24:
      return body(24);
    case 32:
      return body(32);
    default:
      return body(dim);
  }
}

// Up to kLanes consecutive heads of one graph. Where queries are paired, a "line" of vectors holds
// two rows, and a key fills both halves of its own. An odd last row also fills both.
class HeadGroup {
 public:
  HeadGroup(const Attention& problem, const AttentionTask& task)
      : problem_(problem),
        dim_(problem.dim),
        heads_(std::min<Index>(kLanes, problem.heads - task.first_head)),
        first_token_(task.first_token),
        first_head_(task.first_head) {}

  bool paired() const { return pairs_queries(problem_.heads, kLanes); }
  Index rows_in(Index lines) const { return lines << paired(); }
  Index lines_for(Index rows) const { return (rows + paired()) >> paired(); }

  // to[line * dim + d] = scale * from[row + the line's rows, heads, d]. Spare lanes are zero.
  __attribute__((noinline)) void pack(Rows<const float> from, Index row, Index rows, Vec* to,
                                      float scale = 1) const {
    const float* token = start(from, row);
    if (heads_ < kLanes && !paired()) {
      float padded[kLanes * kMaxHeadDim];
      std::fill_n(padded, kLanes * dim_, 0.0f);
      for (Index r = 0; r < rows; ++r) {
        std::copy_n(token + r * from.stride, heads_ * dim_, padded);
        pack_token(padded, dim_, kHalf * dim_, scale, to + r * dim_);
      }
      return;
    }
    const Index step = rows_in(1), pitch = step * from.stride;
    with_known_dim(dim_, [&](Index dim) GF_LAMBDA {
      for (Index left = rows; left > 0; left -= step, to += dim, token += pitch) {
        if (left > kAhead * step) {
          prefetch(token + kAhead * pitch, dim);
          prefetch(to + kAhead * dim, dim);
        }
        pack_token(token, dim, upper(step, left, dim, from.stride), scale, to);
      }
    });
  }

  // The inverse of pack, with a factor per line if `factors` is given.
  __attribute__((noinline)) void unpack(const Vec* from, Index row, Index rows, Rows<float> to,
                                        float scale = 1, const Vec* factors = nullptr) const {
    float* token = start(to, row);
    const auto next_factor = [&]()
                                 GF_LAMBDA { return factors ? *factors++ * scale : splat(scale); };
    if (heads_ < kLanes && !paired()) {
      float padded[kLanes * kMaxHeadDim];
      for (Index r = 0; r < rows; ++r) {
        unpack_token(from + r * dim_, dim_, kHalf * dim_, next_factor(), padded);
        std::copy_n(padded, heads_ * dim_, token + r * to.stride);
      }
      return;
    }
    const Index step = rows_in(1), pitch = step * to.stride;
    with_known_dim(dim_, [&](Index dim) GF_LAMBDA {
      for (Index left = rows; left > 0; left -= step, from += dim, token += pitch) {
        if (left > kAhead * step) prefetch(token + kAhead * pitch, dim);
        unpack_token(from, dim, upper(step, left, dim, to.stride), next_factor(), token);
      }
    });
  }

  // Packs one line for each of the graph's `count` tokens.
  void pack_keys(Rows<const float> from, Index count, Vec* to) const {
    pack(from, 0, count, to);
    for (Index key = count, dim = dim_; paired() && key--;) {
      for (Index d = 0; d < dim; ++d) {
        const float* half = half_of(to[key / 2 * dim + d], key % 2);
        to[key * dim + d] = load_halves(half, half);
      }
    }
  }

  // The backward pass of pack_keys. It overwrites `sums`.
  void unpack_keys(Vec* sums, Index row, Index count, Rows<float> to) const {
    for (Index key = 0, dim = dim_; paired() && key < count; key += 2) {
      const Vec *const a = sums + key * dim, *const b = key + 1 < count ? a + dim : a;
      for (Index d = 0; d < dim; ++d) {
        sums[key / 2 * dim + d] = load_halves(half_of(a[d], 0), half_of(b[d], 0)) +
                                  load_halves(half_of(a[d], 1), half_of(b[d], 1));
      }
    }
    unpack(sums, row, count, to);
  }

  // Loads the softmax statistics of the line that starts at `row`. `which` is 0 for row_max and 1
  // for the inverse sum. Rows from `end` on read as zero.
  GF_INLINE Vec load_stats(Index row, Index end, Index which) const {
    static constexpr float kNone[kHalf] = {};
    const float* const at = stats(row, which);
    if (!paired()) return load_first(at, heads_);
    return load_halves(at, row + 1 < end ? stats(row + 1, which) : which ? kNone : at);
  }

  GF_INLINE void store_stats(Index row, Index end, Index which, const Vec& v) const {
    if (!paired()) return store_first(stats(row, which), v, heads_);
    store(stats(row, which), load<Half>(half_of(v, 0)));
    if (row + 1 < end) store(stats(row + 1, which), load<Half>(half_of(v, 1)));
  }

  // The dropout streams of the line that starts at `row`.
  GF_INLINE Bits streams(Index row) const {
    if (!problem_.dropout.active) return Bits{};
    const Bits lanes = lane_numbers();
    const auto of = [&](Index r, Bits heads) GF_LAMBDA {
      return stream_keys(problem_.dropout, first_token_ + r, heads);
    };
    if (!paired()) return of(row, lanes + static_cast<std::uint32_t>(first_head_));
    return lanes < kHalf ? of(row, lanes % kHalf) : of(row + 1, lanes % kHalf);
  }

 private:
  static constexpr Index kAhead = 2;  // lines

  static GF_INLINE void prefetch(const void* token, Index vectors) {
    for (Index at = 0; at < vectors * kLanes; at += 16) {
      __builtin_prefetch(static_cast<const float*>(token) + at);
    }
  }

  // For pack_token, in a line of `step` rows with so many left.
  static GF_INLINE Index upper(Index step, Index left, Index dim, Index stride) {
    return step == 1 ? kHalf * dim : left > 1 ? stride : 0;
  }

  template <class T>
  T* start(Rows<T> rows, Index row) const {
    return rows.data + (first_token_ + row) * rows.stride + first_head_ * dim_;
  }

  float* stats(Index row, Index which) const {
    return problem_.stats + ((first_token_ + row) * 2 + which) * problem_.heads + first_head_;
  }

  const Attention& problem_;
  Index dim_, heads_, first_token_, first_head_;
};

// Prefetches the tokens of a thread's next task while it computes this one. A small graph spends as
// long waiting for memory as computing, and its rows are too short for the hardware's prefetcher.
class Lookahead {
 public:
  // Spreads the fetches of so many heads over `steps` calls of advance().
  Lookahead(const Attention& problem, const AttentionTask* next, Index heads,
            std::initializer_list<Rows<const float>> tensors, Index steps) {
    constexpr Index kMaxBytes = 192 << 10;  // what the second-level cache can spare
    if (!next) return;
    floats_ = std::min(heads, problem.heads - next->first_head) * problem.dim;
    for (Rows<const float> rows : tensors) {
      if (!rows.data) continue;
      rows.data += next->first_token * rows.stride + next->first_head * problem.dim;
      tensors_[count_++] = rows;
    }
    rows_ = std::min<Index>(next->size, kMaxBytes / (count_ * floats_ * sizeof(float)));
    pace_ = ceil_div(rows_ * count_, steps);
  }

  GF_INLINE void advance() {
    for (Index i = 0; i < pace_ && row_ < rows_; ++i) {
      const float* token = tensors_[tensor_].data + row_ * tensors_[tensor_].stride;
      for (Index at = 0; at < floats_; at += 16) __builtin_prefetch(token + at, 0, 2);
      if (++tensor_ == count_) tensor_ = 0, ++row_;
    }
  }

 private:
  Rows<const float> tensors_[8];
  Index count_ = 0, floats_ = 0, rows_ = 0, pace_ = 0, tensor_ = 0, row_ = 0;
};

}  // namespace gf::GF_NAMESPACE
