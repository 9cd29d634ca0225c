/* The matrix product of a linear layer. The weights are read in place, without repacking.
 *
 * A thread multiplies a panel of a few columns by all rows while it prefetches the next panel, so a
 * product with few rows takes no longer than reading the weights. A tile is the part of the output
 * whose sums are in registers at once.
 *
 * With up to STREAMED_ROWS rows the product is memory-bound, and a tile takes columns that lie far
 * apart. Each column then continues one long sequential stream, which memory serves fastest. With
 * more rows the product is compute-bound, and a tile takes adjacent columns, which need fewer
 * instructions to prefetch.
 *
 * An output is a sum over blocks of the depth. Within a block each lane adds its own terms in
 * order, and the lanes are then added in a fixed pattern. */

#define STEP (2 * LANES) /* the depth of one loop step: a vector of half-precision weights */
#define DEPTH_BLOCK 1024 /* so that a tile's inputs stay in the first-level cache */
#define ROW_BLOCK 256    /* so that all inputs stay in the last-level cache */
#define TASK_COLUMNS 1536
/* No arithmetic overlaps the load of a task's first panel, so a product with few rows uses narrow
 * panels. With many rows it uses wide panels, because each panel reads all the inputs again. */
#define NARROW_PANEL (2 * TILE_COLUMNS)
#define PANEL_BYTES 131072
#define FEW_ROWS 32
#define STREAMED_ROWS 8
#define STREAM_LEAD 1536 /* how far ahead a stream is prefetched, in bytes */
#define STRIP_DEPTH 16
#define PATCH_COLUMNS 256
#define LINES_AHEAD 32
#define MAX_FACTORS 8     /* of a pass's products, in one job */
#define READ_AHEAD 524288 /* the most bytes of weights that a waiting thread reads */

/* A job's work on one block of its rows. */
typedef struct {
    const ts_product_job *job;
    float *inputs; /* [rows][line], in the order in which the loops read them */
    int64_t first_row, rows, line, task_columns;
} Block;

/* One matrix, and the rows of a block that it multiplies. */
typedef struct {
    const char *weights;
    float *inputs;
    int64_t stride, line, rows, depth, dtype;
} Product;

/* The columns from each stream of a task to the next, if they come in runs of `granule`. */
INLINE int64_t stream_spacing(int64_t columns, int64_t granule, int64_t streams) {
    return rounded_up(ceil_div(columns, streams), granule);
}

/* Whether this build multiplies `dtype` in pairs, without converting it to float32 first. */
INLINE bool in_pairs(int64_t dtype) {
#ifdef MULTIPLIES_PAIRS
    return dtype == TS_BFLOAT16;
#else
    return false;
#endif
}

/* Loads half of a step's elements as float32. For bfloat16 the halves are the even and the odd
 * elements, since one shift or mask then converts them. If in_pairs(dtype), there is only half 0,
 * which holds all the elements unconverted. */
INLINE Floats half_of_step(const char *step, int half, int64_t dtype) {
    if (dtype != TS_BFLOAT16) return load_as_floats(step + half * LANES * bytes_of(dtype), dtype);
    const Words pairs = (Words)load(step);
    return (Floats)(in_pairs(dtype) ? pairs : half ? upper_halves(pairs) : pairs << 16);
}

TARGET static void lay_out_in_order(float *target, const char *source, const ts_product_job *job) {
    widen(target, source, job->depth, job->inputs.dtype);
}

TARGET static void lay_out_in_steps(float *target, const char *source, const ts_product_job *job) {
    const int64_t dtype = job->inputs.dtype, bytes = bytes_of(dtype);
    for (int64_t at = 0; at < job->depth; at += STEP) {
        char tail[4 * STEP] = {0};
        const char *step = source + at * bytes;
        if (at + STEP > job->depth) step = memcpy(tail, step, (job->depth - at) * bytes);
        for (int half = 0; half < 2 - in_pairs(dtype); half++, target += LANES)
            store(target, half_of_step(step, half, dtype));
    }
}

typedef struct {
    const float *inputs;
    const char *weights[TILE_COLUMNS];
    float *totals;
    int64_t line, totals_stride, depth;
    int64_t spacing, gap;  /* between streams: in columns, and in bytes of weights */
    uintptr_t ahead, advance; /* the next address to prefetch, and its advance in each step */
} Tile;

INLINE void multiply_step(
    int rows, int64_t dtype, Floats sums[][4], const float *inputs, int64_t line,
    const char *const *weights, int64_t offset) {
    UNROLLED for (int half = 0; half < 2 - in_pairs(dtype); half++) {
        Floats columns[TILE_COLUMNS];
        UNROLLED for (int c = 0; c < TILE_COLUMNS; c++)
            columns[c] = half_of_step(weights[c] + offset, half, dtype);
        UNROLLED for (int r = 0; r < rows; r++) {
            const Floats input = load(inputs + r * line + half * LANES);
            UNROLLED for (int c = 0; c < TILE_COLUMNS; c++) {
#ifdef MULTIPLIES_PAIRS
                if (in_pairs(dtype)) sums[r][c] = fmadd_pairs(input, columns[c], sums[r][c]);
#endif
                if (!in_pairs(dtype)) sums[r][c] = add_product(sums[r][c], input, columns[c]);
            }
        }
    }
}

/* How many bytes one step prefetches from each sequential run of weights. */
INLINE int64_t fetched_in_step(int64_t dtype, bool streams) {
    return (streams ? 1 : TILE_COLUMNS) * STEP * bytes_of(dtype);
}

/* Copies less than a step. A call of memcpy would make the compiler keep the sums in memory. */
INLINE void copy_tail(char *target, const char *source, int64_t bytes) {
    UNROLLED for (int size = 4 * LANES; size >= 2; size /= 2) {
        if (!(bytes & size)) continue;
        memcpy(target, source, size);
        target += size, source += size;
    }
}

/* All arguments but `tile` must be compile-time constants, so that the sums stay in registers. */
INLINE void multiply_tile(int rows, int64_t dtype, bool streams, Tile tile) {
    const int64_t bytes = bytes_of(dtype), end = tile.depth / STEP * STEP * bytes;
    const int runs = streams ? TILE_COLUMNS : 1;
    Floats sums[TILE_ROWS][4];
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int c = 0; c < 4; c++) sums[r][c] = splat(0);
    for (int64_t offset = 0; offset < end; offset += STEP * bytes, tile.ahead += tile.advance) {
        UNROLLED for (int c = 0; c < runs; c++)
            UNROLLED for (int64_t at = 0; at < fetched_in_step(dtype, streams); at += CACHE_LINE)
                __builtin_prefetch((const void *)(tile.ahead + c * tile.gap + at));
        multiply_step(rows, dtype, sums, tile.inputs, tile.line, tile.weights, offset);
        tile.inputs += in_pairs(dtype) ? LANES : STEP;
    }
    if (tile.depth % STEP) {
        char tails[TILE_COLUMNS][4 * STEP] = {{0}};
        const char *padded[TILE_COLUMNS];
        UNROLLED for (int c = 0; c < TILE_COLUMNS; c++) {
            copy_tail(tails[c], tile.weights[c] + end, tile.depth * bytes - end);
            padded[c] = tails[c];
        }
        multiply_step(rows, dtype, sums, tile.inputs, tile.line, padded, 0);
    }
    UNROLLED for (int r = 0; r < rows; r++) {
        const __m256 halves = _mm256_hadd_ps(
            _mm256_hadd_ps(fold_to_8(sums[r][0]), fold_to_8(sums[r][1])),
            _mm256_hadd_ps(fold_to_8(sums[r][2]), fold_to_8(sums[r][3])));
        const __m128 whole = _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
        UNROLLED for (int c = 0; c < TILE_COLUMNS; c++)
            tile.totals[r * tile.totals_stride + c * tile.spacing] += whole[c];
    }
}

/* Adds the products for columns `low` up to `high` to `totals`. The weights are
 * [columns][depth]. */
INLINE void multiply_panels(
    int64_t dtype, bool streams, const Product *job, int64_t low, int64_t high, Matrix totals) {
    const int64_t stride = job->stride, bytes = bytes_of(dtype);
    const int64_t tiles = ceil_div(job->rows, TILE_ROWS);
    const int64_t block = rounded_up(ceil_div(job->depth, ceil_div(job->depth, DEPTH_BLOCK)), STEP);
    const int64_t wide = job->rows > FEW_ROWS ? PANEL_BYTES / (job->depth * bytes) : 0;
    const int64_t panel = streams ? 1 : MAX(1, wide / NARROW_PANEL) * NARROW_PANEL;
    Tile tile = {.line = job->line, .totals_stride = totals.row};
    tile.spacing = streams ? stream_spacing(high - low, 1, TILE_COLUMNS) : 1;
    tile.gap = tile.spacing * stride;
    tile.advance = ceil_div(fetched_in_step(dtype, streams), tiles);
    for (int64_t first = low; first < (streams ? low + tile.spacing : high); first += panel) {
        /* The tiles share the prefetching, so the first reads faster than it prefetches. */
        const int64_t lead = streams ? STREAM_LEAD + stride - stride / tiles : panel * stride;
        tile.ahead = (uintptr_t)job->weights + first * stride + lead;
        for (int64_t at = 0, row = 0, count; at < tiles; at++, row += count) {
            count = ceil_div(job->rows - row, tiles - at);
            for (int64_t start = 0; start < job->depth; start += block) {
                tile.depth = MIN(block, job->depth - start);
                tile.inputs = job->inputs + row * tile.line + (start >> in_pairs(dtype));
                for (int64_t column = first; column < MIN(high, first + panel);
                     column += TILE_COLUMNS) {
                    /* A tile that extends past the last column repeats that column. The extra sums
                     * are never read. */
                    UNROLLED for (int c = 0; c < TILE_COLUMNS; c++)
                        tile.weights[c] = job->weights + start * bytes +
                                          MIN(column + c * tile.spacing, high - 1) * stride;
                    tile.totals = totals.data + row * totals.row + column - low;
#define CASE(n) \
    case n: if (n <= TILE_ROWS) multiply_tile(MIN(n, TILE_ROWS), dtype, streams, tile); break;
                    switch (count) { CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) }
#undef CASE
                    tile.ahead += tile.advance * (tile.depth / STEP);
                }
            }
        }
    }
}

#define MULTIPLY_AS(name, dtype) \
    TARGET static void name(const Product *job, int64_t low, int64_t high, Matrix totals) { \
        if (job->rows <= STREAMED_ROWS) multiply_panels(dtype, true, job, low, high, totals); \
        else multiply_panels(dtype, false, job, low, high, totals); \
    }
MULTIPLY_AS(multiply_float16, TS_FLOAT16)
MULTIPLY_AS(multiply_bfloat16, TS_BFLOAT16)
MULTIPLY_AS(multiply_float32, TS_FLOAT32)

/* Like multiply_panels, but for [depth][columns] weights. It converts a patch of STRIP_DEPTH lines
 * at a time, and meanwhile prefetches a later patch, as the processor cannot foresee lines that lie
 * so far apart. */
INLINE void multiply_patches(
    int64_t dtype, const Product *job, int64_t low, int64_t high, Matrix totals) {
    const int64_t bytes = bytes_of(dtype), stride = job->stride;
    _Alignas(CACHE_LINE) float patch[STRIP_DEPTH][PATCH_COLUMNS] = {{0}};
    for (int64_t start = 0; start < job->depth; start += STRIP_DEPTH) {
        const int64_t depth = MIN(STRIP_DEPTH, job->depth - start);
        const Matrix inputs = {job->inputs + start, job->line, 1};
        for (int64_t column = low; column < high; column += PATCH_COLUMNS) {
            const int64_t width = MIN(PATCH_COLUMNS, high - column);
            for (int64_t k = 0; k < depth; k++) {
                const char *line = job->weights + (start + k) * stride + column * bytes;
                prefetch_line((uintptr_t)line + LINES_AHEAD * stride, width * bytes);
                if (width == PATCH_COLUMNS) widen(patch[k], line, PATCH_COLUMNS, dtype);
                else widen(patch[k], line, width, dtype);
            }
            const Matrix sums = {totals.data + column - low, totals.row, 1};
            accumulate(inputs, (Matrix){patch[0], PATCH_COLUMNS, 1}, sums, job->rows, depth,
                       rounded_up(width, STRIP));
        }
    }
}

TARGET static void multiply_strips(const Product *job, int64_t low, int64_t high, Matrix totals) {
    if (job->dtype == TS_BFLOAT16) multiply_patches(TS_BFLOAT16, job, low, high, totals);
    else if (job->dtype == TS_FLOAT16) multiply_patches(TS_FLOAT16, job, low, high, totals);
    else multiply_patches(TS_FLOAT32, job, low, high, totals);
}

#include "four_bits.h"

/* For each format of weights: how it wants a row of inputs, how it adds its products for some
 * columns to the totals, how many columns it stores together, which no task may split, and in how
 * many streams a task reads it. */
static const struct {
    void (*lay_out)(float *target, const char *source, const ts_product_job *job);
    void (*multiply)(const Product *job, int64_t low, int64_t high, Matrix totals);
    int64_t granule, streams;
} FORMATS[TS_FORMATS] = {
    [TS_DENSE_FLOAT16] = {lay_out_in_steps, multiply_float16, 1, TILE_COLUMNS},
    [TS_DENSE_BFLOAT16] = {lay_out_in_steps, multiply_bfloat16, 1, TILE_COLUMNS},
    [TS_DENSE_FLOAT32] = {lay_out_in_steps, multiply_float32, 1, TILE_COLUMNS},
    [TS_DEPTH_FIRST] = {lay_out_in_order, multiply_strips, 1, 1},
    [TS_FOUR_BITS] = {lay_out_in_bytes, multiply_four_bits, TS_PANEL, BLOCK_STREAMS},
};

INLINE int64_t padded_columns(int64_t columns, int64_t format) {
    return rounded_up(columns, FORMATS[format].granule);
}

TARGET static void lay_out_inputs(const void *given, int64_t row, void *scratch) {
    const Block *block = given;
    const char *source = line_at(block->job->inputs, block->first_row + row, 0, 0);
    FORMATS[block->job->format].lay_out(block->inputs + row * block->line, source, block->job);
}

/* The row stride of the totals. The 16 extra elements keep the rows from sharing a cache set. */
INLINE int64_t totals_stride(const Block *block) {
    return rounded_up(block->task_columns, STRIP) + 16;
}

/* The factor with only those of its rows that are in the block. With none, it has no columns. */
INLINE ts_factor in_block(const Block *block, ts_factor factor) {
    const int64_t end = MIN(factor.first_row + factor.rows, block->first_row + block->rows);
    factor.first_row = MAX(factor.first_row, block->first_row);
    factor.rows = end - factor.first_row;
    factor.columns *= factor.rows > 0;
    return factor;
}

TARGET static void multiply_factor(
    const Block *block, ts_factor factor, int64_t low, int64_t high, float *scratch) {
    const int64_t dtype = block->job->inputs.dtype, bytes = bytes_of(dtype);
    float *inputs = block->inputs + (factor.first_row - block->first_row) * block->line;
    const Product product = {factor.weights, inputs,            factor.stride, block->line,
                             factor.rows,    block->job->depth, dtype};
    const Matrix totals = {scratch, totals_stride(block), 1};
    memset(totals.data, 0, 4 * factor.rows * totals.row);
    for (int64_t row = 0; factor.bias && row < factor.rows; row++)
        widen(totals.data + row * totals.row, factor.bias + low * bytes, high - low, dtype);
    FORMATS[block->job->format].multiply(&product, low, high, totals);
    for (int64_t row = 0; row < factor.rows; row++) {
        char *target = factor.outputs + ((factor.first_row + row) * factor.columns + low) * bytes;
        narrow(target, totals.data + row * totals.row, high - low, dtype);
    }
}

/* A task takes its share of all the factors' columns, laid end to end. */
TARGET static void multiply_columns(const void *given, int64_t index, void *scratch) {
    const Block *block = given;
    int64_t low = index * block->task_columns, high = low + block->task_columns;
    for (int64_t at = 0; at < block->job->count && high > 0; at++) {
        const ts_factor factor = in_block(block, block->job->factors[at]);
        if (MAX(low, 0) < factor.columns)
            multiply_factor(block, factor, MAX(low, 0), MIN(high, factor.columns), scratch);
        const int64_t passed = padded_columns(factor.columns, block->job->format);
        low -= passed, high -= passed;
    }
}

INLINE double product_work(const ts_product_job *job) {
    double outputs = 0;
    for (int64_t at = 0; at < job->count; at++)
        outputs += (double)job->factors[at].rows * job->factors[at].columns;
    return outputs * job->depth;
}

INLINE int64_t columns_in_task(int64_t columns, int64_t format, int64_t threads) {
    const int64_t shares = rounded_up(ceil_div(columns, TASK_COLUMNS), threads);
    return padded_columns(rounded_up(ceil_div(columns, shares), NARROW_PANEL), format);
}

TARGET static Streams first_streams(const ts_step *products, int64_t task, int64_t threads) {
    const int64_t count = MIN(MAX_FACTORS, products->count), format = products->operands[1].format;
    int64_t columns = 0;
    for (int64_t at = 0; at < count; at++)
        columns += padded_columns(products[at].operands[1].heads, format);
    const int64_t each = columns_in_task(columns, format, threads);
    for (int64_t at = 0, low = task * each; at < count; at++) {
        const ts_operand *weights = &products[at].operands[1];
        if (low >= weights->heads) {
            low -= padded_columns(weights->heads, format);
            continue;
        }
        const int64_t stride = weights->array.strides[1], width = MIN(each, weights->heads - low);
        const int64_t streams = FORMATS[format].streams;
        const int64_t spacing = stream_spacing(width, FORMATS[format].granule, streams);
        /* The last stream is the shortest, and no memory need follow its last column. */
        const int64_t length = (width - 1 - (streams - 1) * spacing) * stride;
        return (Streams){products, weights->array.data + low * stride, streams, spacing * stride,
                         MIN(length, READ_AHEAD / streams)};
    }
    return (Streams){products};
}

/* `upcoming` is the step of a pass whose weights are read next, or null. */
TARGET static void multiply_before(const ts_product_job *job, const ts_step *upcoming, Team *team) {
    const int64_t most = ceil_div(job->rows, ceil_div(job->rows, ROW_BLOCK));
    Block block = {job, .line = rounded_up(job->depth, STEP) + 16};
    if (!(block.inputs = reserve(team, TS_FOR_INPUTS, 4 * most * block.line))) return;
    for (; block.first_row < job->rows; block.first_row += most) {
        int64_t columns = 0;
        block.rows = MIN(most, job->rows - block.first_row);
        for (int64_t at = 0; at < job->count; at++)
            columns += padded_columns(in_block(&block, job->factors[at]).columns, job->format);
        if (!columns) continue;
        block.task_columns = columns_in_task(columns, job->format, team->threads);
        run_tasks(team, lay_out_inputs, &block, block.rows, 0, block.rows * job->depth);
        __atomic_store_n(&team->upcoming, upcoming, __ATOMIC_RELAXED);
        run_tasks(team, multiply_columns, &block, ceil_div(columns, block.task_columns),
                  4 * most * totals_stride(&block), product_work(job));
    }
}

TARGET static void multiply(const void *job, Team *team) { multiply_before(job, 0, team); }
