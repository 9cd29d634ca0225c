/* The kernels as AVX-512 shapes them, with each of its instructions written out lane by lane.
 * So any CPU with AVX2 runs all of their code but the few lines of avx512.h. */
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

CALLED Floats fused(Floats a, Floats b, Floats c) {
    BY_LANE(Floats, __builtin_fmaf(a[at], b[at], c[at]));
}
CALLED Floats greater(Floats a, Floats b) { BY_LANE(Floats, a[at] > b[at] ? a[at] : b[at]); }
CALLED Floats from_float16(Halves bits) { BY_LANE(Floats, _cvtsh_ss(bits[at])); }
CALLED Halves to_float16(Floats values) { BY_LANE(Halves, _cvtss_sh(values[at], 0)); }
CALLED Words extended(Halves bits) { BY_LANE(Words, bits[at]); }
INLINE Words upper_halves(Words pairs) { return pairs & 0xFFFF0000; }
INLINE Floats add_product(Floats sum, Floats a, Floats b) { return fused(a, b, sum); }
CALLED __m256 folded(Floats values) {
    __m256 result;
    for (int at = 0; at < 8; at++) result[at] = values[at] + values[at + 8];
    return result;
}
#ifdef MULTIPLIES_PAIRS
/* VDPBF16PS adds the product of the upper halves first. */
CALLED Floats fused_pairs(Floats a, Floats b, Floats c) {
    c = fused((Floats)upper_halves((Words)a), (Floats)upper_halves((Words)b), c);
    return fused((Floats)((Words)a << 16), (Floats)((Words)b << 16), c);
}
#endif

#include "all.h"
const ts_kernels kernels = {"sixteen lanes", multiply, attend, map_rows, run_layer};
