// Between torch's [token, head, dim] and the kernels' [token, dim] vectors of heads.
#pragma once

#include "vec.h"

namespace gf::GF_NAMESPACE {

// Interleaves the low (Half = 0) or high (Half = 1) halves of each group of four lanes.
template <int Half, std::size_t... Lane>
GF_INLINE Vec zip(Vec a, Vec b, std::index_sequence<Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b,
                                 (Lane / 4 * 4 + Half * 2 + Lane % 4 / 2 + Lane % 2 * kLanes)...);
#else
  return __builtin_shuffle(a, b,
                           Ints{(Lane / 4 * 4 + Half * 2 + Lane % 4 / 2 + Lane % 2 * kLanes)...});
#endif
}

// Transposes the 4 x 4 block in each group of four lanes.
GF_INLINE void transpose_quads(Vec (&v)[4]) {
  constexpr auto lanes = std::make_index_sequence<kLanes>{};
  const Vec a = zip<0>(v[0], v[2], lanes), b = zip<1>(v[0], v[2], lanes);
  const Vec c = zip<0>(v[1], v[3], lanes), d = zip<1>(v[1], v[3], lanes);
  v[0] = zip<0>(a, c, lanes);
  v[1] = zip<1>(a, c, lanes);
  v[2] = zip<0>(b, d, lanes);
  v[3] = zip<1>(b, d, lanes);
}

// A vector whose groups of four lanes lie `stride` floats apart.
GF_INLINE Vec load_quads(const float* from, Index stride) {
#if defined(GF_X86_INTRINSICS) && GF_LANES == 8
  return _mm256_insertf128_ps(_mm256_castps128_ps256(_mm_loadu_ps(from)),
                              _mm_loadu_ps(from + stride), 1);
#elif defined(GF_X86_INTRINSICS) && GF_LANES == 16
  __m512 v = _mm512_insertf32x4(_mm512_setzero_ps(), _mm_loadu_ps(from), 0);
  v = _mm512_insertf32x4(v, _mm_loadu_ps(from + stride), 1);
  v = _mm512_insertf32x4(v, _mm_loadu_ps(from + 2 * stride), 2);
  return _mm512_insertf32x4(v, _mm_loadu_ps(from + 3 * stride), 3);
#else
  float lanes[kLanes];
  for (int i = 0; i < kLanes / 4; ++i) std::memcpy(lanes + 4 * i, from + i * stride, 16);
  return load(lanes);
#endif
}

GF_INLINE void store_quads(float* to, Index stride, Vec v) {
  GF_UNROLL
  for (int i = 0; i < kLanes / 4; ++i) {
    const float quad[4] = {v[4 * i], v[4 * i + 1], v[4 * i + 2], v[4 * i + 3]};
    std::memcpy(to + i * stride, quad, sizeof quad);
  }
}

// Up to kLanes consecutive heads of one graph.
class HeadGroup {
 public:
  HeadGroup(const Attention& problem, const AttentionTask& task)
      : dim_(problem.dim),
        heads_(std::min<Index>(kLanes, problem.heads - task.first_head)),
        first_token_(task.first_token),
        first_head_(task.first_head) {}

  Index heads() const { return heads_; }

  // to[r * dim + d] = scale * from[row + r, heads, d]. Spare lanes are zero.
  void pack(Rows<const float> from, Index row, Index rows, Vec* to, float scale = 1) const {
    const Index dim = dim_;
    float padded[kLanes * kMaxHeadDim];
    if (heads_ < kLanes) std::fill_n(padded, kLanes * dim, 0.0f);
    for (Index r = 0; r < rows; ++r, to += dim) {
      const float* token = start(from, row + r);
      if (r + kAhead < rows) prefetch(token + kAhead * from.stride);
      if (heads_ < kLanes) token = std::copy_n(token, heads_ * dim, padded) - heads_ * dim;
      if (dim < 4) {
        for (Index d = 0; d < dim; ++d) {
          for (int h = 0; h < kLanes; ++h) to[d][h] = scale * token[h * dim + d];
        }
        continue;
      }
      for (Index next = 0; next < dim; next += 4) {
        const Index d = std::min(next, dim - 4);  // the last step overlaps the one before
        Vec v[4];
        GF_UNROLL
        for (int i = 0; i < 4; ++i) v[i] = load_quads(token + i * dim + d, 4 * dim);
        transpose_quads(v);
        GF_UNROLL
        for (int i = 0; i < 4; ++i) to[d + i] = v[i] * scale;
      }
    }
  }

  // The inverse of pack, with a factor per row and head if `factors` is given.
  void unpack(const Vec* from, Index row, Index rows, Rows<float> to, float scale = 1,
              const Vec* factors = nullptr) const {
    const Index dim = dim_;
    float padded[kLanes * kMaxHeadDim];
    for (Index r = 0; r < rows; ++r, from += dim) {
      const Vec factor = factors ? factors[r] * scale : splat(scale);
      float* const target = start(to, row + r);
      if (r + kAhead < rows) prefetch(target + kAhead * to.stride);
      float* const token = heads_ < kLanes ? padded : target;
      for (Index d = 0; dim < 4 && d < dim; ++d) {
        for (int h = 0; h < kLanes; ++h) token[h * dim + d] = from[d][h] * factor[h];
      }
      for (Index next = 0; dim >= 4 && next < dim; next += 4) {
        const Index d = std::min(next, dim - 4);
        Vec v[4];
        GF_UNROLL
        for (int i = 0; i < 4; ++i) v[i] = from[d + i] * factor;
        transpose_quads(v);
        GF_UNROLL
        for (int i = 0; i < 4; ++i) store_quads(token + i * dim + d, 4 * dim, v[i]);
      }
      if (heads_ < kLanes) std::copy_n(padded, heads_ * dim, target);
    }
  }

 private:
  // A group's slice of a token is too short, and too far from the next, for the hardware's
  // prefetcher.
  static constexpr Index kAhead = 3;

  GF_INLINE void prefetch(const float* token) const {
    for (Index i = 0; i < heads_ * dim_; i += 16) __builtin_prefetch(token + i);
  }

  template <class T>
  T* start(Rows<T> rows, Index row) const {
    return rows.data + (first_token_ + row) * rows.stride + first_head_ * dim_;
  }

  Index dim_, heads_, first_token_, first_head_;
};

}  // namespace gf::GF_NAMESPACE
