/* Vectors of LANES elements, written with the compiler's portable vector extensions. */
#include "kernels.h"

#define INLINE TARGET static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 12")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef int32_t Integers __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));

INLINE int64_t ceil_div(int64_t count, int64_t size) { return (count + size - 1) / size; }
INLINE int64_t rounded_up(int64_t count, int64_t size) { return ceil_div(count, size) * size; }
INLINE int64_t bytes_of(int64_t dtype) { return dtype == TS_FLOAT32 ? 4 : 2; }

INLINE Floats splat(float value) { return value - (Floats){0}; }

/* Selects by lane. `where` is the result of a comparison, so each lane is all ones or zero. */
#define CHOOSE(where, yes, no) \
    ((Floats)(((Words)(where) & (Words)(yes)) | (~(Words)(where) & (Words)(no))))
