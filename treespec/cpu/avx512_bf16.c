/* The kernels for AVX-512 with BF16, whose dot-product instruction multiplies pairs of bfloat16. */
#ifdef __x86_64__
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vnni,avx512bf16,fma,f16c")))
#define HAS_VNNI
#include "avx512.h"

#define MULTIPLIES_PAIRS
INLINE Floats fmadd_pairs(Floats a, Floats b, Floats c) {
    return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b);
}

#include "all.h"
const ts_kernels ts_avx512_bf16 = KERNELS("avx512_bf16");
#endif
