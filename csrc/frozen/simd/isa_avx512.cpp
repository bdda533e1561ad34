#if defined(__x86_64__)
#define GF_AVX512
#include "dispatch.h"
#endif
