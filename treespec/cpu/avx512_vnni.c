/* The kernels for AVX-512 with VNNI, whose dot-product instruction multiplies bytes. */
#ifdef __x86_64__
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vnni,fma,f16c")))
#define HAS_VNNI
#include "avx512.h"

#include "all.h"
const ts_kernels ts_avx512_vnni = KERNELS("avx512_vnni");
#endif
