/* Weights in 4 bits: how they are packed, and their product with inputs in 8 bits. `kernels.h` has
 * the layout. A vector's lanes are columns throughout, so no lanes are ever added. */

#define TOP_LEVEL 15
#define ZERO_BITS 63u           /* of a code */
#define CODE_SHIFT 12           /* takes a code to its place in the bits of its step */
#define LEAST_STEP (103u << 23) /* the bits of 2^-24 */
#define TASK_PANELS 10          /* that one task packs */
#define BLOCK_STREAMS (2 * LANES / TS_PANEL)
/* How far ahead a stream is prefetched, in bytes. With less, several rows would wait for memory. */
#define BLOCK_LEAD (12288 / BLOCK_STREAMS)

/* One row's inputs for a block. Each is `step` times its level. */
typedef struct __attribute__((may_alias)) {
    uint32_t levels[TS_GROUP / 4]; /* signed bytes */
    float step, sum;
} Group;

INLINE Floats as_floats(Words values) { return __builtin_convertvector((Integers)values, Floats); }
INLINE Floats step_of(Words codes) { return (Floats)((codes << CODE_SHIFT) + LEAST_STEP); }
INLINE Floats zero_of(Words codes) { return as_floats(codes & ZERO_BITS) * 0.25f; }

TARGET static void lay_out_in_bytes(float *target, const char *source, const ts_product_job *job) {
    const int64_t dtype = job->inputs.dtype;
    Group *group = (Group *)target;
    for (int64_t at = 0; at < job->depth; at += TS_GROUP, group++) {
        float values[TS_GROUP];
        const char *next = source + at * bytes_of(dtype);
        if (at + TS_GROUP <= job->depth) widen(values, next, TS_GROUP, dtype);
        else widen(memset(values, 0, sizeof values), next, job->depth - at, dtype);
        __m256 parts[4], top = _mm256_set1_ps(1e-20f);
        UNROLLED for (int part = 0; part < 4; part++) {
            parts[part] = _mm256_loadu_ps(values + 8 * part);
            top = _mm256_max_ps(top, _mm256_max_ps(parts[part], -parts[part]));
        }
        top = _mm256_max_ps(top, _mm256_permute2f128_ps(top, top, 1));
        top = _mm256_max_ps(top, _mm256_permute_ps(top, 0x4E));
        top = _mm256_max_ps(top, _mm256_permute_ps(top, 0xB1));
        __m256i levels[4];
        UNROLLED for (int part = 0; part < 4; part++)
            levels[part] = _mm256_cvtps_epi32(parts[part] * (127 / top));
        /* Packing works within each half of a vector, which the permutation undoes. */
        const __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(levels[0], levels[1]),
                                                 _mm256_packs_epi32(levels[2], levels[3]));
        const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
        _mm256_storeu_si256((__m256i *)group->levels, _mm256_permutevar8x32_epi32(bytes, order));
        /* This instruction adds unsigned bytes, so each is first raised by 128. */
        const __m256i sums = _mm256_sad_epu8(bytes ^ _mm256_set1_epi8(-128), (__m256i){0});
        group->step = top[0] / 127;
        group->sum = group->step * (sums[0] + sums[1] + sums[2] + sums[3] - 128 * TS_GROUP);
    }
}

/* Two vectors of columns: either the halves of one panel, or a panel from each of two streams. */
typedef struct {
    const float *inputs;
    const char *panels[BLOCK_STREAMS];
    float *totals;
    int64_t line, totals_stride, groups;
    int64_t spacing;          /* between streams, in columns */
    uintptr_t ahead, advance; /* how far into the panels to prefetch, and its advance a group */
} BlockTile;

/* `rows` must be a compile-time constant, so that the sums stay in registers. */
INLINE void multiply_blocks(int rows, BlockTile tile) {
    Floats sums[TILE_ROWS][2] = {{{0}}};
    for (int64_t at = 0; at < tile.groups; at++, tile.ahead += tile.advance) {
        const ts_block *blocks[2];
        const Group *groups[TILE_ROWS];
        Words dots[TILE_ROWS][2] = {{{0}}};
        UNROLLED for (int stream = 0; stream < BLOCK_STREAMS; stream++)
            prefetch_line((uintptr_t)tile.panels[stream] + tile.ahead, sizeof(ts_block));
        UNROLLED for (int v = 0; v < 2; v++)
            blocks[v] = (const ts_block *)tile.panels[v * LANES / TS_PANEL] + at;
        UNROLLED for (int r = 0; r < rows; r++)
            groups[r] = (const Group *)(tile.inputs + r * tile.line) + at;
        UNROLLED for (int quad = 0; quad < TS_GROUP / 4; quad++) {
            Words levels[2];
            UNROLLED for (int v = 0; v < 2; v++) {
                const Words both = (Words)load(&blocks[v]->levels[quad / 2][v * LANES % TS_PANEL]);
                levels[v] = both >> quad % 2 * 4 & 0x0F0F0F0F;
            }
            UNROLLED for (int r = 0; r < rows; r++) {
                const Words bytes = groups[r]->levels[quad] + (Words){0};
                UNROLLED for (int v = 0; v < 2; v++)
                    dots[r][v] = add_dots(dots[r][v], levels[v], bytes);
            }
        }
        UNROLLED for (int v = 0; v < 2; v++) {
            Halves halves;
            memcpy(&halves, &blocks[v]->codes[v * LANES % TS_PANEL], sizeof halves);
            const Words codes = zero_extend(halves);
            const Floats step = step_of(codes), lowest = -zero_of(codes);
            UNROLLED for (int r = 0; r < rows; r++) {
                const Floats sum = fmadd(as_floats(whole_dots(dots[r][v])), splat(groups[r]->step),
                                         lowest * groups[r]->sum);
                sums[r][v] = fmadd(sum, step, sums[r][v]);
            }
        }
    }
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < 2; v++) {
            const int64_t column = v * (BLOCK_STREAMS > 1 ? tile.spacing : LANES);
            float *total = tile.totals + r * tile.totals_stride + column;
            store(total, load(total) + sums[r][v]);
        }
}

TARGET static void multiply_four_bits(
    const Product *job, int64_t low, int64_t high, Matrix totals) {
    const int64_t tiles = ceil_div(job->rows, TILE_ROWS);
    BlockTile tile = {.line = job->line, .totals_stride = totals.row};
    tile.groups = ceil_div(job->depth, TS_GROUP), tile.advance = ceil_div(sizeof(ts_block), tiles);
    tile.spacing = stream_spacing(high - low, TS_PANEL, BLOCK_STREAMS);
    for (int64_t first = low; first < low + tile.spacing; first += TS_PANEL) {
        /* A stream that is past the last column repeats the first. Its sums are never read. */
        for (int64_t stream = 0, column = first; stream < BLOCK_STREAMS;
             stream++, column += tile.spacing)
            tile.panels[stream] = job->weights + (column < high ? column : first) * job->stride;
        /* As in `multiply_panels`, several tiles need a longer lead. */
        tile.ahead = BLOCK_LEAD + (sizeof(ts_block) - tile.advance) * tile.groups;
        for (int64_t at = 0, row = 0, count; at < tiles; at++, row += count) {
            count = ceil_div(job->rows - row, tiles - at);
            tile.inputs = job->inputs + row * tile.line;
            tile.totals = totals.data + row * totals.row + first - low;
#define CASE(n) case n: if (n <= TILE_ROWS) multiply_blocks(MIN(n, TILE_ROWS), tile); break;
            switch (count) { CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) }
#undef CASE
            tile.ahead += tile.advance * tile.groups;
        }
    }
}

/* A NaN becomes `low`. */
INLINE Floats clamped(Floats x, float low, float high) {
    return minimum(maximum(x, splat(low)), splat(high));
}

/* The code whose levels lie nearest to `step` apart, with `middle` halfway between their ends. */
INLINE Words code_for(Floats step, Floats middle) {
    step = clamped(step, 0x1.1p-24f, 0x1.ep7f);
    const Floats quarters = clamped(2 * TOP_LEVEL - 4 * middle / step, 0, ZERO_BITS);
    const Words zero = (Words)(quarters + ROUNDER) & ZERO_BITS;
    const Words exact = ((Words)step - LEAST_STEP) >> CODE_SHIFT;
    return ((exact - zero + ZERO_BITS / 2) & ~ZERO_BITS) | zero;
}

/* The levels span a little less than the weights and 0. Of three zeros a quarter of a step apart,
 * the best has an eighth less squared error than the middle one. More tries would gain little. */
INLINE Words best_code(const Floats *weights) {
    Floats low = splat(0), high = splat(0), errors[3] = {{0}}, least = splat(INFINITY);
    for (int at = 0; at < TS_GROUP; at += 2) {
        low = minimum(minimum(weights[at], weights[at + 1]), low);
        high = maximum(maximum(weights[at], weights[at + 1]), high);
    }
    const Words middle = code_for((high - low) * (0.97f / TOP_LEVEL), (high + low) / 2);
    const Floats inverse = 1 / step_of(middle), zero = zero_of(middle);
    for (int at = 0; at < TS_GROUP; at++) {
        /* A float near 192 has 16 bits of fraction. As a signed integer, those are the way from the
         * nearest level, in units of 2^-32 of a step. */
        const Words fraction = (Words)fmadd(weights[at], inverse, zero + 192) << 16;
        UNROLLED for (int shift = -1; shift <= 1; shift++) {
            const Floats error = as_floats(fraction + ((uint32_t)shift << 30));
            errors[shift + 1] = fmadd(error, error, errors[shift + 1]);
        }
    }
    Words best = middle;
    UNROLLED for (int shift = -1; shift <= 1; shift++) {
        /* The outermost weights may be nearest to a level that does not exist. */
        const Floats own = zero_of(middle + shift);
        const Floats beyond = maximum(fmadd(high, inverse, own) - (TOP_LEVEL + 0.5f), splat(0)) +
                              maximum(-0.5f - fmadd(low, inverse, own), splat(0));
        const Floats error = errors[shift + 1] * 0x1p-64f + 2 * beyond;
        best = (Words)CHOOSE(error < least, middle + shift, best);
        least = minimum(error, least);
    }
    return best;
}

/* Packs LANES columns of a block, from `first` on. They lie `stride` bytes apart in `source`. */
INLINE void pack_lanes(
    int64_t dtype, ts_block *block, int first, const char *source, int64_t stride) {
    const int in_word = 4 / bytes_of(dtype);
    Floats words[TS_GROUP], weights[TS_GROUP];
    for (int lane = 0; lane < LANES; lane += 8)
        for (int at = 0; at < TS_GROUP / in_word; at += 8)
            transpose((float *)&words[at] + lane, LANES, source + lane * stride + 4 * at, stride);
    for (int at = 0; at < TS_GROUP / in_word; at++)
        UNROLLED for (int which = 0; which < in_word; which++)
            weights[at * in_word + which] = element_of((Words)words[at], which, dtype);
    const Words codes = best_code(weights);
    const Floats inverse = 1 / step_of(codes), zero = zero_of(codes);
    for (int word = 0; word < TS_GROUP / 8; word++) {
        Words both = {0};
        UNROLLED for (int at = 0; at < 8; at++) {
            const Floats exact = fmadd(weights[8 * word + at], inverse, zero);
            const Words level = (Words)(clamped(exact, 0, TOP_LEVEL) + ROUNDER) & TOP_LEVEL;
            both |= level << (at % 4 * 8 + at / 4 * 4);
        }
        store(&block->levels[word][first], (Floats)both);
    }
    const Halves halves = __builtin_convertvector(codes, Halves);
    memcpy(&block->codes[first], &halves, sizeof halves);
}

INLINE void pack_panel(int64_t dtype, const ts_packing_job *job, int64_t index) {
    const int64_t panels = ceil_div(job->columns, TS_PANEL), first = index % panels * TS_PANEL;
    const int64_t columns = MIN(TS_PANEL, job->columns - first), bytes = bytes_of(dtype);
    const char *panel = line_at(job->weights, index / panels, first, 0);
    ts_block *block = job->blocks + index * ceil_div(job->depth, TS_GROUP);
    for (int64_t at = 0; at < job->depth; at += TS_GROUP, block++) {
        const char *source = panel + at * bytes;
        int64_t stride = job->weights.strides[1];
        char padded[TS_PANEL][4 * TS_GROUP];
        /* The next panel is fetched in the order in which it lies in memory. */
        prefetch_line((uintptr_t)panel + TS_PANEL * (stride + at * bytes),
                      TS_PANEL * TS_GROUP * bytes);
        if (columns < TS_PANEL || at + TS_GROUP > job->depth) {
            memset(padded, 0, sizeof padded);
            for (int64_t column = 0; column < columns; column++)
                memcpy(padded[column], source + column * stride,
                       MIN(TS_GROUP, job->depth - at) * bytes);
            source = padded[0], stride = sizeof padded[0];
        }
        for (int lane = 0; lane < TS_PANEL; lane += LANES)
            pack_lanes(dtype, block, lane, source + lane * stride, stride);
    }
}

INLINE int64_t panels_of(const ts_packing_job *job) {
    return job->count * ceil_div(job->columns, TS_PANEL);
}

TARGET static void pack_panels(const void *given, int64_t task, void *scratch) {
    const ts_packing_job *job = given;
    const int64_t first = task * TASK_PANELS;
    for (int64_t at = first; at < MIN(first + TASK_PANELS, panels_of(job)); at++) {
#define CASE(dtype) case dtype: pack_panel(dtype, job, at); break;
        switch (job->weights.dtype) { CASE(TS_BFLOAT16) CASE(TS_FLOAT16) CASE(TS_FLOAT32) }
#undef CASE
    }
}

INLINE double packing_work(const ts_packing_job *job) {
    return 8. * job->count * job->columns * job->depth;
}

TARGET static void pack(const void *job, Team *team) {
    run_tasks(team, pack_panels, job, ceil_div(panels_of(job), TASK_PANELS), 0, packing_work(job));
}
