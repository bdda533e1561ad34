#if defined(__x86_64__)
#include "simd/prelude.h"

#define GF_NAMESPACE avx2
#define GF_LANES 8
#define GF_X86_INTRINSICS
GF_BEGIN_TARGET("avx2,fma")
#include "simd/kernels.h"
GF_END_TARGET

const gf::Isa gf::kAvx2 = avx2::describe("avx2");
#endif
