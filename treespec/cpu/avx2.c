/* The kernels for AVX2. Every CPU with AVX2 also has F16C. */
#ifdef __x86_64__
#include <immintrin.h>

#define TARGET __attribute__((target("avx2,fma,f16c")))
#define LANES 8
#define TILE_ROWS 4
#define TILE_COLUMNS 3
#include "vectors.h"

INLINE Floats fmadd(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats maximum(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Floats minimum(Floats a, Floats b) { return _mm256_min_ps(a, b); }
INLINE Floats from_float16(Halves bits) { return _mm256_cvtph_ps((__m128i)bits); }
INLINE Halves to_float16(Floats values) { return (Halves)_mm256_cvtps_ph(values, 0); }
INLINE Words zero_extend(Halves bits) { return (Words)_mm256_cvtepu16_epi32((__m128i)bits); }
#define UPPER ~0x0000FFFF0000FFFFll
/* A tile fills all 16 registers, so the mask must stay in memory. */
INLINE Words upper_halves(Words pairs) {
    static const __m256i mask = {UPPER, UPPER, UPPER, UPPER};
    __asm__("vpand %1, %0, %0" : "+x"(pairs) : "m"(mask));
    return pairs;
}
/* This is assembly because, with the intrinsic, the compiler copies sums between registers and then
 * has to spill some. */
INLINE Floats add_product(Floats sum, Floats a, Floats b) {
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
}
INLINE __m256 fold_to_8(Floats values) { return values; }
/* Adds the products of each lane's four 4-bit levels and four signed bytes to its two 16-bit sums,
 * which have room for eight such steps. `whole_dots` then adds the two. */
INLINE Words add_dots(Words sums, Words levels, Words bytes) {
    const __m256i pairs = _mm256_maddubs_epi16((__m256i)levels, (__m256i)bytes);
    sums = (Words)_mm256_add_epi16((__m256i)sums, pairs);
    __asm__("" : "+x"(sums)); /* Or the compiler would reorder the additions, and spill. */
    return sums;
}
INLINE Words whole_dots(Words sums) {
    return (Words)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1));
}

#include "all.h"
const ts_kernels ts_avx2 = KERNELS("avx2");
#endif
