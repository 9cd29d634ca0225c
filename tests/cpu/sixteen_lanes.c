/* Builds the kernels with AVX-512's vector width and tile sizes, emulating each of its instructions
 * lane by lane. Any CPU with AVX2 can then run all of the AVX-512 build except avx512.h. */
#include <immintrin.h>

#define TARGET __attribute__((target("avx2,fma,f16c")))
#define LANES 16
#define TILE_ROWS 6
#define TILE_COLUMNS 4
#include "vectors.h"

#define CALLED TARGET static __attribute__((noinline))
#define BY_LANE(type, value)                                \
    type result;                                            \
    for (int at = 0; at < LANES; at++) result[at] = value; \
    return result

CALLED Floats fmadd(Floats a, Floats b, Floats c) {
    BY_LANE(Floats, __builtin_fmaf(a[at], b[at], c[at]));
}
CALLED Floats maximum(Floats a, Floats b) { BY_LANE(Floats, a[at] > b[at] ? a[at] : b[at]); }
CALLED Floats minimum(Floats a, Floats b) { BY_LANE(Floats, a[at] < b[at] ? a[at] : b[at]); }
CALLED Floats from_float16(Halves bits) { BY_LANE(Floats, _cvtsh_ss(bits[at])); }
CALLED Halves to_float16(Floats values) { BY_LANE(Halves, _cvtss_sh(values[at], 0)); }
CALLED Words zero_extend(Halves bits) { BY_LANE(Words, bits[at]); }
INLINE Words upper_halves(Words pairs) { return pairs & 0xFFFF0000; }
INLINE Floats add_product(Floats sum, Floats a, Floats b) { return fmadd(a, b, sum); }
CALLED __m256 fold_to_8(Floats values) {
    __m256 result;
    for (int at = 0; at < 8; at++) result[at] = values[at] + values[at + 8];
    return result;
}
CALLED Words add_dots(Words sums, Words levels, Words bytes) {
    for (int at = 0; at < LANES; at++)
        for (int shift = 0; shift < 32; shift += 8)
            sums[at] += (uint8_t)(levels[at] >> shift) * (int8_t)(bytes[at] >> shift);
    return sums;
}
INLINE Words whole_dots(Words sums) { return sums; }
#ifdef MULTIPLIES_PAIRS
/* VDPBF16PS adds the product of the upper halves first. */
CALLED Floats fmadd_pairs(Floats a, Floats b, Floats c) {
    c = fmadd((Floats)upper_halves((Words)a), (Floats)upper_halves((Words)b), c);
    return fmadd((Floats)((Words)a << 16), (Floats)((Words)b << 16), c);
}
#endif

#include "all.h"
const ts_kernels kernels = KERNELS("sixteen lanes");
