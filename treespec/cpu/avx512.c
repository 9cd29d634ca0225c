/* The kernels for AVX-512. */
#ifdef __x86_64__
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,fma,f16c")))
#include "avx512.h"

#include "all.h"
const ts_kernels ts_avx512 = KERNELS("avx512");
#endif
