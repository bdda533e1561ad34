#if defined(__x86_64__)
#include "simd/prelude.h"

#define GF_NAMESPACE avx512
#define GF_LANES 16

// A test build can lower the 16-lane kernels to baseline instructions, to run them anywhere.
#ifdef GF_PORTABLE_AVX512
#include "simd/kernels.h"
#else
#define GF_X86_INTRINSICS
GF_BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,avx2,fma")
#include "simd/kernels.h"
GF_END_TARGET
#endif

const gf::Isa gf::kAvx512 = avx512::describe("avx512");
#endif
