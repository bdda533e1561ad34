#if defined(__x86_64__)
#define GF_AVX2
#include "dispatch.h"
#endif
