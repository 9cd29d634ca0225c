/* A few rows times a packed float32 matrix, in about the time that it takes to read the matrix.
 *
 * The matrix is cut into panels of columns, each stored as [depth][columns]. While a panel is
 * multiplied the next is fetched, so the arithmetic hides behind the memory traffic. Each output
 * adds its terms in one order, however many rows there are.
 */
#ifndef TREESPEC_LINEAR_H
#define TREESPEC_LINEAR_H

#include <stdint.h>

typedef struct ts_linear_job {
    const float *inputs; /* [rows][depth] */
    const float *panels; /* [count][depth][columns] */
    float *outputs;      /* [rows][count * columns] */
    int64_t rows, depth, count, columns;
    int64_t shares, next_share;
} ts_linear_job;

/* OpenMP's GOMP_parallel. */
typedef void (*ts_parallel)(void (*work)(void *), void *job, unsigned threads, unsigned flags);

#if defined(__x86_64__)
#include <immintrin.h>

#define TS_LANES 8
#define TS_TILE_ROWS 6
#define TS_TILE_TARGET __attribute__((target("avx2,fma")))
#define TS_VECTOR __m256
#define TS_OP(name) _mm256_##name##_ps
#define TS_TILED(name) name##_avx2
#include "tiles.h"

#define TS_LANES 16
#define TS_TILE_ROWS 12
#define TS_TILE_TARGET __attribute__((target("avx512f")))
#define TS_VECTOR __m512
#define TS_OP(name) _mm512_##name##_ps
#define TS_TILED(name) name##_avx512
#include "tiles.h"

/* The most columns of a panel that this CPU takes, or 0. It also takes 16. */
static inline int ts_panel_columns(void) {
    if (__builtin_cpu_supports("avx512f")) return 32;
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") ? 16 : 0;
}

static inline void ts_linear(ts_linear_job *job, ts_parallel parallel) {
    void (*work)(void *) = job->columns == 32 ? ts_multiply_avx512 : ts_multiply_avx2;
    job->next_share = 0;
    if (parallel && job->shares > 1) parallel(work, job, (unsigned)job->shares, 0);
    else work(job);
}
#else
static inline int ts_panel_columns(void) { return 0; }
static inline void ts_linear(ts_linear_job *job, ts_parallel parallel) {}
#endif
#endif
