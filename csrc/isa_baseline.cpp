// 128-bit vectors, which every x86-64 and AArch64 processor has.
#include "simd/prelude.h"

#define GF_NAMESPACE baseline
#define GF_LANES 4
#include "simd/kernels.h"

#if defined(__x86_64__)
const gf::Isa gf::kBaseline = baseline::describe("sse2");
#elif defined(__aarch64__)
const gf::Isa gf::kBaseline = baseline::describe("neon");
#else
const gf::Isa gf::kBaseline = baseline::describe("generic");
#endif
