/* Tree attention, in which each row sums over its keys in the order of their cache slots.
 *
 * A task handles queries of one request and one KV head, one query in each vector lane. So the
 * scores, their maximum and their sum never cross lanes. A masked key gets a weight of exactly
 * zero, which changes no sum. A row's result therefore depends only on the keys that it sees, and
 * on their order.
 *
 * A few queries would leave most lanes idle, so their scores have a key in each lane instead. Every
 * sum still has the same terms in the same order, so the bits are the same. */
#include <math.h>

#define KEY_BLOCK 48
#define FEW_QUERIES (3 * LANES / 4)
#define KEY_VECTORS 3 /* that few queries are scored against at once */
#define KEY_SPAN (KEY_VECTORS * LANES)

typedef struct {
    ts_attention_job job;
    int64_t group; /* query heads for a KV head */
    int64_t lanes; /* queries in a task */
    int64_t tiles; /* tasks for each request and KV head */
    int64_t key_line, value_line;
} Attention;

/* One task's queries and scratch memory. The queries of a request and KV head are numbered row by
 * row, and within a row by query head. The task has `count` of them, from `first` on. */
typedef struct {
    int64_t request, kv_head, first, count;
    int64_t low, high; /* the range of slots that the queries can see */
    uint32_t *seen;    /* [slots]: a bit for each query that sees the slot */
    float *scores;     /* [high - low][lanes], or for few queries [count][score_line] */
    float *queries;    /* [key_dim][lanes], or for few queries [count][key_line] */
    float *mixed;      /* [lanes][value_line]: the weighted sums of the values */
    float *block;      /* [KEY_BLOCK][key_line or value_line] */
} QueryTask;

INLINE char *line_of_row(const ts_attention_job *job, ts_array array, int64_t row, int64_t head) {
    return line_at(array, row / job->span, head, row % job->span);
}

/* Sets `bits` in each entry of `seen` that `mask`, one line of a mask, marks as visible. A null
 * mask makes every entry visible. */
INLINE void mark_visible(
    uint32_t *seen, uint32_t bits, const char *mask, int64_t dtype, int64_t count) {
    if (!mask)
        for (int64_t at = 0; at < count; at++) seen[at] |= bits;
    else if (dtype == TS_BOOL)
        for (int64_t at = 0; at < count; at++) seen[at] |= mask[at] ? bits : 0;
    else if (dtype == TS_FLOAT32)
        for (int64_t at = 0; at < count; at++) seen[at] |= TS_AT(float, mask + 4 * at) ? 0 : bits;
    else
        for (int64_t at = 0; at < count; at++)
            seen[at] |= TS_AT(uint16_t, mask + 2 * at) & 0x7FFF ? 0 : bits;
}

TARGET static void find_visible(const Attention *attention, QueryTask *task) {
    const ts_attention_job *job = &attention->job;
    const int64_t request = task->request, past = job->past[request];
    const int64_t earlier = job->size - job->width, last = task->first + task->count - 1;
    const int64_t rows = job->starts[request + 1] - job->starts[request];
    const int64_t first = MIN(past, MAX(0, job->first[request]));
    task->low = job->window ? MAX(first, past - job->window + 1) : first;
    task->high = past + earlier + (job->tree_mask.data ? rows : last / attention->group + 1);
    memset(task->seen + task->low, 0, 4 * (task->high - task->low));
    for (int64_t lane = 0, lanes; lane < task->count; lane += lanes) {
        const int64_t row = (task->first + lane) / attention->group;
        lanes = MIN(task->count - lane, (row + 1) * attention->group - task->first - lane);
        const uint32_t bits = (uint32_t)(((1ull << lanes) - 1) << lane);
        const ts_array keys = job->key_mask, tree = job->tree_mask;
        const int64_t depth = job->window && tree.data ? job->depths[request * job->width + row] : row;
        const int64_t oldest = MAX(task->low, job->window ? past + depth - job->window + 1 : 0);
        const char *padding = keys.data ? line_at(keys, request, oldest, 0) : 0;
        const int64_t end = tree.data ? past : past + row + 1;
        mark_visible(task->seen + oldest, bits, padding, keys.dtype, end - oldest);
        if (tree.data)
            mark_visible(task->seen + past, bits, line_at(tree, request, row, 0), tree.dtype,
                         earlier + rows);
    }
    while (task->low < task->high && !task->seen[task->low]) task->low++;
    while (task->low < task->high && !task->seen[task->high - 1]) task->high--;
}

INLINE void prefetch_line(uintptr_t line, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += CACHE_LINE) __builtin_prefetch((const void *)(line + at));
}

INLINE void prefetch_first_block(const QueryTask *task, ts_array array, int64_t dim) {
    for (int64_t slot = task->low; slot < MIN(task->high, task->low + KEY_BLOCK); slot++)
        prefetch_line((uintptr_t)line_at(array, task->request, task->kv_head, slot),
                      dim * bytes_of(array.dtype));
}

/* Converts the keys or values of `count` slots to float32 in the task's block, and prefetches the
 * next block's. */
INLINE void widen_block(
    const QueryTask *task, ts_array array, int64_t slot, int64_t count, int64_t dim, int64_t line) {
    const char *source = line_at(array, task->request, task->kv_head, slot);
    const int64_t stride = array.strides[2];
#define CASE(dtype) \
    case dtype: \
        for (int64_t at = 0; at < count; at++, source += stride) { \
            prefetch_line((uintptr_t)source + KEY_BLOCK * stride, dim * bytes_of(dtype)); \
            widen(task->block + at * line, source, dim, dtype); \
        } \
        break;
    switch (array.dtype) { CASE(TS_BFLOAT16) CASE(TS_FLOAT16) CASE(TS_FLOAT32) }
#undef CASE
}

/* Writes the task's queries, times the scale, as the rows of `target`. */
INLINE void read_queries(const Attention *attention, const QueryTask *task, Matrix target) {
    const ts_attention_job *job = &attention->job;
    for (int64_t lane = 0; lane < task->count; lane++) {
        const int64_t row = job->starts[task->request] + (task->first + lane) / attention->group;
        const int64_t head =
            task->kv_head * attention->group + (task->first + lane) % attention->group;
        widen(task->block, line_of_row(job, job->query, row, head), job->key_dim, job->query.dtype);
        for (int64_t at = 0; at < job->key_dim; at++)
            target.data[lane * target.row + at * target.column] = task->block[at] * job->scale;
    }
}

TARGET static void score(const Attention *attention, const QueryTask *task) {
    const ts_attention_job *job = &attention->job;
    const int64_t lanes = attention->lanes, line = attention->key_line;
    memset(task->queries, 0, 4 * job->key_dim * lanes);
    read_queries(attention, task, (Matrix){task->queries, 1, lanes});
    const Matrix queries = {task->queries, lanes, 1};
    for (int64_t slot = task->low; slot < task->high; slot += KEY_BLOCK) {
        const int64_t count = MIN(KEY_BLOCK, task->high - slot), step = STRIP_ROWS * STRIP / lanes;
        widen_block(task, job->keys, slot, count, job->key_dim, line);
        /* The last step may run past the last key. The buffer has room for those scores, and they
         * are never read. */
        for (int64_t at = 0; at < count; at += step) {
            const Matrix keys = {task->block + at * line, line, 1};
            const Matrix scores = {task->scores + (slot - task->low + at) * lanes, lanes, 1};
            if (lanes == STRIP)
                multiply_strip(STRIP_ROWS, 2, false, keys, queries, scores, job->key_dim);
            else multiply_strip(2 * STRIP_ROWS, 1, false, keys, queries, scores, job->key_dim);
        }
    }
}

INLINE bool has_few_queries(const ts_attention_job *job, const QueryTask *task) {
    return task->count <= FEW_QUERIES && task->high - task->low >= KEY_SPAN &&
           job->key_dim * bytes_of(job->keys.dtype) % 32 == 0;
}

INLINE int64_t score_line(const QueryTask *task) {
    return rounded_up(task->high - task->low, LANES);
}

/* `keys` is [words][KEY_SPAN], unconverted. The first two arguments must be constants. */
INLINE void score_span(
    int rows, int64_t dtype, Matrix queries, const float *keys, Matrix scores, int64_t dim) {
    const int in_word = 4 / bytes_of(dtype);
    Floats sums[4][KEY_VECTORS] = {{{0}}};
    for (int64_t at = 0; at < dim; at += in_word, keys += KEY_SPAN)
        UNROLLED for (int which = 0; which < in_word; which++)
            UNROLLED for (int v = 0; v < KEY_VECTORS; v++) {
                const Floats key = element_of((Words)load(keys + v * LANES), which, dtype);
                UNROLLED for (int r = 0; r < rows; r++)
                    sums[r][v] = fmadd(key, splat(queries.data[r * queries.row + at + which]),
                                       sums[r][v]);
            }
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < KEY_VECTORS; v++)
            store(scores.data + r * scores.row + v * LANES, sums[r][v]);
}

INLINE void score_few_as(int64_t dtype, const Attention *attention, const QueryTask *task) {
    const ts_attention_job *job = &attention->job;
    const int64_t dim = job->key_dim, bytes = dim * bytes_of(dtype), stride = job->keys.strides[2];
    const int64_t line = attention->key_line, tiles = ceil_div(task->count, 4);
    float *turned = task->block;
    for (int64_t next = task->low; next < task->high; next += KEY_SPAN) {
        /* The last span overlaps the one before, so that it reads nothing past the last key. */
        const int64_t slot = MIN(next, task->high - KEY_SPAN);
        const char *source = line_at(job->keys, task->request, task->kv_head, slot);
        for (int key = 0; key < KEY_SPAN; key += 8, source += 8 * stride)
            for (int64_t at = 0; at < bytes; at += 32) {
                prefetch_line((uintptr_t)source + KEY_BLOCK * stride + 8 * at, 8 * 32);
                transpose(turned + at / 4 * KEY_SPAN + key, KEY_SPAN, source + at, stride);
            }
        for (int64_t tile = 0, row = 0, count; tile < tiles; tile++, row += count) {
            const Matrix queries = {task->queries + row * line, line, 1};
            const Matrix scores = {task->scores + row * score_line(task) + slot - task->low,
                                   score_line(task), 1};
            count = ceil_div(task->count - row, tiles - tile);
#define CASE(n) case n: score_span(n, dtype, queries, turned, scores, dim); break;
            switch (count) { CASE(1) CASE(2) CASE(3) CASE(4) }
#undef CASE
        }
    }
}

TARGET static void score_few(const Attention *attention, const QueryTask *task) {
    read_queries(attention, task, (Matrix){task->queries, attention->key_line, 1});
#define CASE(dtype) case dtype: score_few_as(dtype, attention, task); break;
    switch (attention->job.keys.dtype) { CASE(TS_BFLOAT16) CASE(TS_FLOAT16) CASE(TS_FLOAT32) }
#undef CASE
}

INLINE Floats soft_capped(Floats x, float cap) {
    const Floats ratio = x / cap, square = ratio * ratio;
    const Floats decay = exp_of_negative(-2 * magnitude(ratio)), far = (1 - decay) / (1 + decay);
    /* Near zero, 1 - decay would cancel, so tanh comes from its series there. */
    static const float series[] = {-17.f / 315, 2.f / 15, -1.f / 3, 1.f};
    Floats near = splat(62.f / 2835);
    UNROLLED for (int term = 0; term < 4; term++) near = fmadd(near, square, splat(series[term]));
    return CHOOSE(square < 0.0625f, x * near, cap * CHOOSE(x < 0, -far, far));
}

INLINE float sink_of(const Attention *attention, const QueryTask *task, int64_t query) {
    const float *sinks = attention->job.sinks;
    const int64_t group = attention->group;
    return sinks ? sinks[task->kv_head * group + (task->first + query) % group] : -INFINITY;
}

/* The maximum starts finite, so a query that sees no key gets weights of zero, not NaN. */
INLINE Floats first_maximum(Floats sinks) { return CHOOSE(sinks > -3e38f, sinks, splat(-3e38f)); }

/* Caps a vector of scores, and hides those whose lane of `seen` is zero, in place. */
INLINE Floats mask_scores(float *scores, Words seen, float softcap) {
    Floats values = load(scores);
    if (softcap) values = soft_capped(values, softcap);
    store(scores, values = CHOOSE(seen == 0, splat(-INFINITY), values));
    return values;
}

/* Turns the scores of one vector of queries into unnormalised softmax weights, in place. Returns
 * each query's sum of weights. */
INLINE Floats scores_to_weights(
    const Attention *attention, const QueryTask *task, int64_t first_lane) {
    const ts_attention_job *job = &attention->job;
    const int64_t count = task->high - task->low, lanes = attention->lanes;
    float *scores = task->scores + first_lane;
    Words bits;
    Floats sinks;
    for (int lane = 0; lane < LANES; lane++) {
        bits[lane] = 1u << (first_lane + lane);
        sinks[lane] = sink_of(attention, task, first_lane + lane);
    }
    Floats top = first_maximum(sinks);
    for (int64_t at = 0; at < count; at++) {
        const Words seen = bits & task->seen[task->low + at];
        top = maximum(mask_scores(scores + at * lanes, seen, job->softcap), top);
    }
    Floats total = exp_of_negative(sinks - top);
    for (int64_t at = 0; at < count; at++) {
        const Floats weights = exp_of_negative(load(scores + at * lanes) - top);
        total += weights;
        store(scores + at * lanes, weights);
    }
    return total;
}

/* The same for all of a task's few queries. */
TARGET static void few_scores_to_weights(
    const Attention *attention, const QueryTask *task, float *totals) {
    const int64_t count = task->high - task->low, line = score_line(task);
    const float softcap = attention->job.softcap;
    const uint32_t *seen = task->seen + task->low;
    memset(task->seen + task->high, 0, 4 * LANES);
    for (int64_t query = 0; query < task->count; query++) {
        float *scores = task->scores + query * line;
        const Floats sink = splat(sink_of(attention, task, query));
        Floats tops = first_maximum(sink);
        for (int64_t at = 0; at < count; at += LANES) {
            const Words own = (Words)load(seen + at) & 1u << query;
            tops = maximum(mask_scores(scores + at, own, softcap), tops);
        }
        float top = tops[0];
        for (int lane = 1; lane < LANES; lane++) top = MAX(top, tops[lane]);
        totals[query] = exp_of_negative(sink - top)[0];
        for (int64_t at = 0; at < count; at += LANES)
            store(scores + at, exp_of_negative(load(scores + at) - top));
    }
    /* Each addition must wait for the last, so the queries take turns. */
    for (int64_t at = 0; at < count; at += LANES)
        for (int64_t query = 0; query < task->count; query++) {
            const float *weights = task->scores + query * line + at;
            float total = totals[query];
            UNROLLED for (int lane = 0; lane < LANES; lane++) total += weights[lane];
            totals[query] = total;
        }
}

INLINE bool is_finite(const float *line, int64_t count) {
    uint32_t found = 0;
    for (int64_t at = 0; at < count; at++) found |= line[at] - line[at] != 0;
    return !found;
}

/* `weights` has a row for each query. */
TARGET static void sum_values(
    const Attention *attention, const QueryTask *task, Matrix weights, float *totals) {
    const ts_attention_job *job = &attention->job;
    const int64_t line = attention->value_line;
    const uint32_t all_queries = (uint32_t)((1ull << task->count) - 1);
    memset(task->mixed, 0, 4 * task->count * line);
    for (int64_t slot = task->low; slot < task->high; slot += KEY_BLOCK) {
        const int64_t count = MIN(KEY_BLOCK, task->high - slot);
        widen_block(task, job->values, slot, count, job->value_dim, line);
        /* A weight of zero does not hide a NaN or infinite value, since the product is NaN. So zero
         * such a value, and give NaN only to the queries that see it. */
        for (int64_t at = 0; at < count; at++) {
            const uint32_t seen = task->seen[slot + at];
            if (seen == all_queries || is_finite(task->block + at * line, job->value_dim)) continue;
            memset(task->block + at * line, 0, 4 * line);
            for (int64_t lane = 0; lane < task->count; lane++)
                if (seen >> lane & 1) totals[lane] = NAN;
        }
        const Matrix values = {task->block, line, 1}, mixed = {task->mixed, line, 1};
        accumulate(weights, values, mixed, task->count, count, line);
        weights.data += KEY_BLOCK * weights.column;
    }
}

/* Points the task's buffers into `scratch`, and returns the number of bytes that they take. */
INLINE int64_t divide_scratch(const Attention *attention, uintptr_t scratch, QueryTask *task) {
    const int64_t lanes = attention->lanes, slots = attention->job.slots + KEY_BLOCK;
    const uintptr_t start = scratch;
    task->block = (float *)scratch;
    task->queries =
        (float *)(scratch += 4 * KEY_BLOCK * MAX(attention->key_line, attention->value_line));
    task->mixed = (float *)(scratch += 4 * attention->key_line * lanes);
    task->scores = (float *)(scratch += 4 * attention->value_line * lanes);
    task->seen = (uint32_t *)(scratch += 4 * slots * lanes);
    return scratch + 4 * slots - start;
}

TARGET static void attend_queries(const void *given, int64_t index, void *scratch) {
    const Attention *attention = given;
    const ts_attention_job *job = &attention->job;
    const int64_t head = index / attention->tiles, group = attention->group;
    QueryTask task = {head / job->kv_heads, head % job->kv_heads};
    const int64_t start = job->starts[task.request], rows = job->starts[task.request + 1] - start;
    /* In a prefill the last rows see the most keys, so their tasks are started first. */
    task.first = (attention->tiles - 1 - index % attention->tiles) * attention->lanes;
    if ((task.count = MIN(attention->lanes, rows * group - task.first)) <= 0) return;
    divide_scratch(attention, (uintptr_t)scratch, &task);
    /* The unused part of the block also enters the arithmetic, though its results are dropped. Zero
     * it, because leftover bits such as subnormals could be slow. */
    memset(task.block, 0, (char *)task.queries - (char *)task.block);

    float totals[STRIP];
    find_visible(attention, &task);
    prefetch_first_block(&task, job->keys, job->key_dim);
    const bool is_few = has_few_queries(job, &task);
    (is_few ? score_few : score)(attention, &task);
    prefetch_first_block(&task, job->values, job->value_dim);
    if (is_few) {
        few_scores_to_weights(attention, &task, totals);
        sum_values(attention, &task, (Matrix){task.scores, score_line(&task), 1}, totals);
    } else {
        for (int64_t lane = 0; lane < task.count; lane += LANES)
            store(totals + lane, scores_to_weights(attention, &task, lane));
        sum_values(attention, &task, (Matrix){task.scores, 1, attention->lanes}, totals);
    }
    for (int64_t lane = 0; lane < task.count; lane++) {
        const int64_t query = task.first + lane, dtype = job->query.dtype;
        const int64_t line =
            (start + query / group) * job->heads + task.kv_head * group + query % group;
        float *mixed = task.mixed + lane * attention->value_line;
        const float scale = totals[lane] == 0 ? 0 : 1 / totals[lane];
        for (int64_t at = 0; at < attention->value_line; at++) mixed[at] *= scale;
        narrow(job->outputs + line * job->value_dim * bytes_of(dtype), mixed, job->value_dim,
               dtype);
    }
}

TARGET static void cache_rows(const ts_attention_job *job) {
    const int64_t bytes = bytes_of(job->query.dtype);
    for (int64_t request = 0; request < job->requests; request++) {
        int64_t slot = job->past[request] + job->size - job->width;
        for (int64_t row = job->starts[request]; row < job->starts[request + 1]; row++, slot++) {
            for (int64_t head = 0; head < job->kv_heads; head++) {
                memcpy(line_at(job->keys, request, head, slot),
                       line_of_row(job, job->new_keys, row, head), job->key_dim * bytes);
                memcpy(line_at(job->values, request, head, slot),
                       line_of_row(job, job->new_values, row, head), job->value_dim * bytes);
            }
        }
    }
}

INLINE double attention_work(const ts_attention_job *job) {
    return 2. * job->starts[job->requests] * job->heads * job->slots * job->key_dim;
}

TARGET static void attend(const void *given, Team *team) {
    const ts_attention_job *job = given;
    Attention attention = {*job, job->heads / job->kv_heads};
    const int64_t real = job->starts[job->requests];
    const int64_t row_bytes = job->heads * job->value_dim * bytes_of(job->query.dtype);
    int64_t widest = 0, wide_tasks = 0;
    for (int64_t request = 0; request < job->requests; request++) {
        const int64_t queries = (job->starts[request + 1] - job->starts[request]) * attention.group;
        widest = MAX(widest, queries);
        wide_tasks += queries / STRIP * job->kv_heads;
    }
    /* A task with two vectors of queries reads the keys once for both, but leaves fewer tasks to
     * balance among the threads. */
    attention.lanes = wide_tasks >= 4 * team->threads ? STRIP : LANES;
    attention.tiles = ceil_div(widest, attention.lanes);
    attention.key_line = rounded_up(job->key_dim, LANES);
    attention.value_line = rounded_up(job->value_dim, STRIP);
    if (job->new_keys.data) cache_rows(job);
    memset(job->outputs + real * row_bytes, 0, (job->rows - real) * row_bytes);
    QueryTask unused;
    const int64_t tasks = job->requests * job->kv_heads * attention.tiles;
    run_tasks(team, attend_queries, &attention, tasks, divide_scratch(&attention, 0, &unused),
              attention_work(job));
}
