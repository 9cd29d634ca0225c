/* The loops of linear.h, which includes them once for each vector width. A panel is two vectors. */

/* `rows` is a constant wherever this is inlined, so that the sums stay in registers. */
TS_TILE_TARGET static inline __attribute__((always_inline)) void TS_TILED(ts_tile)(
    int rows, const ts_linear_job *job, int64_t row, int64_t panel, uintptr_t ahead, int64_t pace) {
    const int64_t depth = job->depth, line = job->count * 2 * TS_LANES;
    const float *inputs = job->inputs + row * depth;
    const float *weights = job->panels + panel * depth * 2 * TS_LANES;
    float *outputs = job->outputs + row * line + panel * 2 * TS_LANES;
    TS_VECTOR left[TS_TILE_ROWS], right[TS_TILE_ROWS];
#pragma GCC unroll 12
    for (int r = 0; r < rows; r++) left[r] = right[r] = TS_OP(setzero)();
    for (int64_t k = 0; k < depth; k++, weights += 2 * TS_LANES, ahead += pace) {
        __builtin_prefetch((const void *)ahead, 0, 2);
        if (TS_LANES == 16) __builtin_prefetch((const void *)(ahead + 64), 0, 2);
        TS_VECTOR first = TS_OP(loadu)(weights), second = TS_OP(loadu)(weights + TS_LANES);
#pragma GCC unroll 12
        for (int r = 0; r < rows; r++) {
            TS_VECTOR input = TS_OP(set1)(inputs[r * depth + k]);
            left[r] = TS_OP(fmadd)(input, first, left[r]);
            right[r] = TS_OP(fmadd)(input, second, right[r]);
        }
    }
#pragma GCC unroll 12
    for (int r = 0; r < rows; r++) {
        TS_OP(storeu)(outputs + r * line, left[r]);
        TS_OP(storeu)(outputs + r * line + TS_LANES, right[r]);
    }
}

#define TS_TILE_OF(n) \
    case n: \
        if (n <= TS_TILE_ROWS) \
            TS_TILED(ts_tile)(n <= TS_TILE_ROWS ? n : 1, job, row, panel, ahead, pace); \
        break;

/* Takes shares of the panels until none is left, so any number of threads finishes the job. */
TS_TILE_TARGET static void TS_TILED(ts_multiply)(void *given) {
    ts_linear_job *job = (ts_linear_job *)given;
    const int64_t tiles = (job->rows + TS_TILE_ROWS - 1) / TS_TILE_ROWS;
    const int64_t bytes = job->depth * 8 * TS_LANES, pace = 8 * TS_LANES / tiles;
    int64_t share;
    while ((share = __atomic_fetch_add(&job->next_share, 1, __ATOMIC_RELAXED)) < job->shares) {
        const int64_t end = job->count * (share + 1) / job->shares;
        for (int64_t panel = job->count * share / job->shares; panel < end; panel++) {
            /* One tile fetches a page ahead. Several fetch the next panel, a part each. */
            uintptr_t ahead = (uintptr_t)job->panels + panel * bytes + (tiles > 1 ? bytes : 4096);
            for (int64_t tile = 0; tile < tiles; tile++, ahead += pace * job->depth) {
                const int64_t row = job->rows * tile / tiles;
                switch (job->rows * (tile + 1) / tiles - row) {
                    TS_TILE_OF(1) TS_TILE_OF(2) TS_TILE_OF(3) TS_TILE_OF(4)
                    TS_TILE_OF(5) TS_TILE_OF(6) TS_TILE_OF(7) TS_TILE_OF(8)
                    TS_TILE_OF(9) TS_TILE_OF(10) TS_TILE_OF(11) TS_TILE_OF(12)
                }
            }
        }
    }
}

#undef TS_TILE_OF
#undef TS_LANES
#undef TS_TILE_ROWS
#undef TS_TILE_TARGET
#undef TS_VECTOR
#undef TS_OP
#undef TS_TILED
