// Vectors of GF_LANES floats, in the vector extensions of GCC and Clang.
#pragma once

namespace gf::GF_NAMESPACE {

constexpr int kLanes = GF_LANES;

typedef float Vec __attribute__((vector_size(kLanes * 4)));
typedef std::uint32_t Bits __attribute__((vector_size(kLanes * 4)));
typedef std::int32_t Ints __attribute__((vector_size(kLanes * 4)));

GF_INLINE Vec splat(float x) { return x - Vec{}; }
GF_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }

template <class V = Vec>
GF_INLINE V load(const void* from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

template <class V>
GF_INLINE void store(void* to, V v) {
  std::memcpy(to, &v, sizeof v);
}

// The first `count` lanes; the others read as zero and are not written.
GF_INLINE Vec load_first(const float* from, Index count) {
  if (count >= kLanes) return load(from);
  Vec v{};
  for (int lane = 0; lane < count; ++lane) v[lane] = from[lane];
  return v;
}

GF_INLINE void store_first(float* to, Vec v, Index count) {
  if (count >= kLanes) return store(to, v);
  for (int lane = 0; lane < count; ++lane) to[lane] = v[lane];
}

GF_INLINE Bits lane_numbers() {
  Bits numbers{};
  GF_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

GF_INLINE float sum_lanes(Vec v) {
  typedef float Quad __attribute__((vector_size(16)));
  Quad quads[kLanes / 4];
  std::memcpy(quads, &v, sizeof v);
  GF_UNROLL
  for (int i = 1; i < kLanes / 4; ++i) quads[0] += quads[i];
  return (quads[0][0] + quads[0][2]) + (quads[0][1] + quads[0][3]);
}

// e^x for x <= 0, from a minimax fit of 2^f (error 1e-7). Below e^-80 it is exactly zero, which
// covers -inf and keeps denormals out of the products that follow. NaN stays NaN.
GF_INLINE Vec exp(Vec x) {
  constexpr float kLog2E = 1.44269504089f;
  // Adding 1.5 * 2^23 rounds to an integer, and leaves it, biased, in the low mantissa bits.
  constexpr float kRound = 12582912.0f + 127;
  const Vec rounded = x * kLog2E + kRound;
  const Vec f = x * kLog2E - (rounded - kRound);
  Vec p = f * 1.326472910e-3f + 9.671512640e-3f;
  p = p * f + 5.550733737e-2f;
  p = p * f + 2.402224209e-1f;
  p = p * f + 6.931469776e-1f;
  p = p * f + 1.0f;
  return x < -80.0f ? Vec{} : p * (Vec)((Bits)rounded << 23);
}

}  // namespace gf::GF_NAMESPACE
