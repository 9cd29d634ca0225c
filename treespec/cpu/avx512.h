/* The vector primitives for AVX-512. The including file defines TARGET. */
#include <immintrin.h>

#define LANES 16
#define TILE_ROWS 6
#define TILE_COLUMNS 4
#include "vectors.h"

INLINE Floats fmadd(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats maximum(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE Floats minimum(Floats a, Floats b) { return _mm512_min_ps(a, b); }
INLINE Floats from_float16(Halves bits) { return _mm512_cvtph_ps((__m256i)bits); }
INLINE Halves to_float16(Floats values) { return (Halves)_mm512_cvtps_ph(values, 0); }
INLINE Words zero_extend(Halves bits) { return (Words)_mm512_cvtepu16_epi32((__m256i)bits); }
INLINE Words upper_halves(Words pairs) { return pairs & 0xFFFF0000; }
INLINE Floats add_product(Floats sum, Floats a, Floats b) { return fmadd(a, b, sum); }
INLINE __m256 fold_to_8(Floats values) {
    return _mm512_castps512_ps256(values) + _mm512_extractf32x8_ps(values, 1);
}
/* `avx2.c` says what these two do. With VNNI, the sums are whole from the start. */
#ifdef HAS_VNNI
INLINE Words add_dots(Words sums, Words levels, Words bytes) {
    return (Words)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)levels, (__m512i)bytes);
}
INLINE Words whole_dots(Words sums) { return sums; }
#else
INLINE Words add_dots(Words sums, Words levels, Words bytes) {
    const __m512i pairs = _mm512_maddubs_epi16((__m512i)levels, (__m512i)bytes);
    sums = (Words)_mm512_add_epi16((__m512i)sums, pairs);
    __asm__("" : "+v"(sums));
    return sums;
}
INLINE Words whole_dots(Words sums) {
    return (Words)_mm512_madd_epi16((__m512i)sums, _mm512_set1_epi16(1));
}
#endif
