/* Tree attention, in which a row adds its keys in the order of their slots.
 *
 * A task takes the queries of one request and one KV head, one to a lane. So scores, their maximum
 * and their sum never cross lanes. A hidden key gets a weight of exactly zero, which changes no
 * sum, and so a row's result depends only on the keys that it sees and on their order.
 */
#include <math.h>

#define KEY_BLOCK 48

typedef struct {
    ts_attention_job job;
    int64_t group; /* query heads for a KV head */
    int64_t lanes; /* queries in a task */
    int64_t tiles; /* tasks for a head */
    int64_t key_line, value_line;
} Attention;

/* A task's queries are those from `first` on, counted row by row over the heads of its group. */
typedef struct {
    int64_t request, kv_head, first, count;
    int64_t low, high; /* the slots that any of them sees */
    uint32_t *seen;    /* [slots]: a bit for each query that sees the slot */
    float *scores;     /* [high - low][lanes] */
    float *queries;    /* [key_dim][lanes] */
    float *mixed;      /* [lanes][value_line] */
    float *block;      /* [KEY_BLOCK][key_line or value_line] */
} Queries;

INLINE char *line_of_row(const ts_attention_job *job, ts_array array, int64_t row, int64_t head) {
    return line_at(array, row / job->span, head, row % job->span);
}

/* Sets `bits` in the entries of `seen` that a line of a mask leaves visible. */
INLINE void mark(uint32_t *seen, uint32_t bits, const char *mask, int64_t dtype, int64_t count) {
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

TARGET static void find_visible(const Attention *attention, Queries *own) {
    const ts_attention_job *job = &attention->job;
    const int64_t request = own->request, past = job->past[request];
    const int64_t earlier = job->size - job->width, last = own->first + own->count - 1;
    const int64_t rows = job->starts[request + 1] - job->starts[request];
    const int64_t first = MIN(past, MAX(0, job->first[request]));
    own->low = job->window ? MAX(first, past - job->window + 1) : first;
    own->high = past + earlier + (job->tree_mask.data ? rows : last / attention->group + 1);
    memset(own->seen + own->low, 0, 4 * (own->high - own->low));
    for (int64_t lane = 0, lanes; lane < own->count; lane += lanes) {
        const int64_t row = (own->first + lane) / attention->group;
        lanes = MIN(own->count - lane, (row + 1) * attention->group - own->first - lane);
        const uint32_t bits = (uint32_t)(((1ull << lanes) - 1) << lane);
        const int64_t depth = job->window ? job->depths[request * job->width + row] : 0;
        const int64_t oldest = MAX(own->low, job->window ? past + depth - job->window + 1 : 0);
        const ts_array keys = job->key_mask, tree = job->tree_mask;
        const char *padding = keys.data ? line_at(keys, request, oldest, 0) : 0;
        mark(own->seen + oldest, bits, padding, keys.dtype, past - oldest);
        const char *ancestors = tree.data ? line_at(tree, request, row, 0) : 0;
        mark(own->seen + past, bits, ancestors, tree.dtype, earlier + (tree.data ? rows : row + 1));
    }
    while (own->low < own->high && !own->seen[own->low]) own->low++;
    while (own->low < own->high && !own->seen[own->high - 1]) own->high--;
}

/* Copies the lines of `count` slots into the task's block, and fetches those of the next block. */
INLINE void widen_block(
    const Queries *own, ts_array array, int64_t slot, int64_t count, int64_t dim, int64_t line) {
    const char *source = line_at(array, own->request, own->kv_head, slot);
    const int64_t stride = array.strides[2];
#define CASE(dtype) \
    case dtype: \
        for (int64_t at = 0; at < count; at++, source += stride) { \
            for (int64_t byte = 0; byte < dim * bytes_of(dtype); byte += CACHE_LINE) \
                __builtin_prefetch((const void *)((uintptr_t)source + KEY_BLOCK * stride + byte)); \
            widen(own->block + at * line, source, dim, dtype); \
        } \
        break;
    switch (array.dtype) { CASE(TS_BFLOAT16) CASE(TS_FLOAT16) CASE(TS_FLOAT32) }
#undef CASE
}

TARGET static void score(const Attention *attention, const Queries *own) {
    const ts_attention_job *job = &attention->job;
    const int64_t lanes = attention->lanes, line = attention->key_line;
    memset(own->queries, 0, 4 * job->key_dim * lanes);
    for (int64_t lane = 0; lane < own->count; lane++) {
        const int64_t row = job->starts[own->request] + (own->first + lane) / attention->group;
        const int64_t head =
            own->kv_head * attention->group + (own->first + lane) % attention->group;
        widen(own->block, line_of_row(job, job->query, row, head), job->key_dim, job->query.dtype);
        for (int64_t at = 0; at < job->key_dim; at++)
            own->queries[at * lanes + lane] = own->block[at] * job->scale;
    }
    const Matrix queries = {own->queries, lanes, 1};
    for (int64_t slot = own->low; slot < own->high; slot += KEY_BLOCK) {
        const int64_t count = MIN(KEY_BLOCK, own->high - slot), step = STRIP_ROWS * STRIP / lanes;
        widen_block(own, job->keys, slot, count, job->key_dim, line);
        /* The last step may pass the last key. Those scores have room, and are never read. */
        for (int64_t at = 0; at < count; at += step) {
            const Matrix keys = {own->block + at * line, line, 1};
            const Matrix scores = {own->scores + (slot - own->low + at) * lanes, lanes, 1};
            if (lanes == STRIP)
                multiply_strip(STRIP_ROWS, 2, false, keys, queries, scores, job->key_dim);
            else multiply_strip(2 * STRIP_ROWS, 1, false, keys, queries, scores, job->key_dim);
        }
    }
}

INLINE Floats soft_capped(Floats x, float cap) {
    const Floats ratio = x / cap, square = ratio * ratio;
    const Floats decay = exp_of_negative(-2 * magnitude(ratio)), far = (1 - decay) / (1 + decay);
    /* Near zero, 1 - decay would cancel, so tanh comes from its series there. */
    static const float series[] = {-17.f / 315, 2.f / 15, -1.f / 3, 1.f};
    Floats near = splat(62.f / 2835);
    UNROLLED for (int term = 0; term < 4; term++) near = fused(near, square, splat(series[term]));
    return CHOOSE(square < 0.0625f, x * near, cap * CHOOSE(x < 0, -far, far));
}

/* Turns one vector of the scores into weights, and returns their sums. */
INLINE Floats weigh(const Attention *attention, const Queries *own, int64_t first_lane) {
    const ts_attention_job *job = &attention->job;
    const int64_t count = own->high - own->low, lanes = attention->lanes;
    float *scores = own->scores + first_lane;
    Words bits;
    Floats sinks = splat(-INFINITY);
    for (int lane = 0; lane < LANES; lane++) {
        const int64_t head = (own->first + first_lane + lane) % attention->group;
        bits[lane] = 1u << (first_lane + lane);
        if (job->sinks) sinks[lane] = job->sinks[own->kv_head * attention->group + head];
    }
    /* It is finite, so that a query that sees no key gets weights of zero. */
    Floats top = CHOOSE(sinks > -3e38f, sinks, splat(-3e38f));
    for (int64_t at = 0; at < count; at++) {
        Floats values = load(scores + at * lanes);
        if (job->softcap) values = soft_capped(values, job->softcap);
        values = CHOOSE((bits & own->seen[own->low + at]) == 0, splat(-INFINITY), values);
        top = greater(values, top);
        store(scores + at * lanes, values);
    }
    Floats total = exp_of_negative(sinks - top);
    for (int64_t at = 0; at < count; at++) {
        const Floats weights = exp_of_negative(load(scores + at * lanes) - top);
        total += weights;
        store(scores + at * lanes, weights);
    }
    return total;
}

INLINE bool is_finite(const float *line, int64_t count) {
    uint32_t found = 0;
    for (int64_t at = 0; at < count; at++) found |= line[at] - line[at] != 0;
    return !found;
}

TARGET static void mix(const Attention *attention, const Queries *own, float *totals) {
    const ts_attention_job *job = &attention->job;
    const int64_t lanes = attention->lanes, line = attention->value_line;
    const uint32_t everyone = (uint32_t)((1ull << own->count) - 1);
    memset(own->mixed, 0, 4 * own->count * line);
    for (int64_t slot = own->low; slot < own->high; slot += KEY_BLOCK) {
        const int64_t count = MIN(KEY_BLOCK, own->high - slot);
        widen_block(own, job->values, slot, count, job->value_dim, line);
        /* Zero times NaN is NaN. So such a value is left out, and spoils only those who see it. */
        for (int64_t at = 0; at < count; at++) {
            const uint32_t seen = own->seen[slot + at];
            if (seen == everyone || is_finite(own->block + at * line, job->value_dim)) continue;
            memset(own->block + at * line, 0, 4 * line);
            for (int64_t lane = 0; lane < own->count; lane++)
                if (seen >> lane & 1) totals[lane] = NAN;
        }
        const Matrix weights = {own->scores + (slot - own->low) * lanes, 1, lanes};
        const Matrix values = {own->block, line, 1}, mixed = {own->mixed, line, 1};
        accumulate(weights, values, mixed, own->count, count, line);
    }
}

/* Divides a task's scratch, and returns its size in bytes. */
INLINE int64_t divide_scratch(const Attention *attention, uintptr_t scratch, Queries *own) {
    const int64_t lanes = attention->lanes, slots = attention->job.slots + KEY_BLOCK;
    const uintptr_t start = scratch;
    own->block = (float *)scratch;
    own->queries =
        (float *)(scratch += 4 * KEY_BLOCK * MAX(attention->key_line, attention->value_line));
    own->mixed = (float *)(scratch += 4 * attention->key_line * lanes);
    own->scores = (float *)(scratch += 4 * attention->value_line * lanes);
    own->seen = (uint32_t *)(scratch += 4 * slots * lanes);
    return scratch + 4 * slots - start;
}

TARGET static void attend_queries(const void *given, int64_t index, void *scratch) {
    const Attention *attention = given;
    const ts_attention_job *job = &attention->job;
    const int64_t head = index / attention->tiles, group = attention->group;
    Queries own = {head / job->kv_heads, head % job->kv_heads};
    const int64_t start = job->starts[own.request], rows = job->starts[own.request + 1] - start;
    /* In a prompt the last rows see the most keys, so they go first. */
    own.first = (attention->tiles - 1 - index % attention->tiles) * attention->lanes;
    if ((own.count = MIN(attention->lanes, rows * group - own.first)) <= 0) return;
    divide_scratch(attention, (uintptr_t)scratch, &own);
    /* Lanes past the real ones are computed and dropped. Left as they are, they could be slow. */
    memset(own.block, 0, (char *)own.queries - (char *)own.block);

    float totals[STRIP];
    find_visible(attention, &own);
    score(attention, &own);
    for (int64_t lane = 0; lane < own.count; lane += LANES)
        store(totals + lane, weigh(attention, &own, lane));
    mix(attention, &own, totals);
    for (int64_t lane = 0; lane < own.count; lane++) {
        const int64_t query = own.first + lane, dtype = job->query.dtype;
        const int64_t line =
            (start + query / group) * job->heads + own.kv_head * group + query % group;
        float *mixed = own.mixed + lane * attention->value_line;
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

TARGET static bool attend(const ts_attention_job *job, ts_threads threads) {
    Attention attention = {*job, job->heads / job->kv_heads};
    const int64_t real = job->starts[job->requests];
    const int64_t row_bytes = job->heads * job->value_dim * bytes_of(job->query.dtype);
    int64_t widest = 0, wide_tasks = 0;
    for (int64_t request = 0; request < job->requests; request++) {
        const int64_t queries = (job->starts[request + 1] - job->starts[request]) * attention.group;
        widest = MAX(widest, queries);
        wide_tasks += queries / STRIP * job->kv_heads;
    }
    threads = threads_for(threads, 2. * real * job->heads * job->slots * job->key_dim);
    /* Two vectors of queries share the reading of the keys, but make fewer tasks to balance. */
    attention.lanes = wide_tasks >= 4 * threads.count ? STRIP : LANES;
    attention.tiles = parts_of(widest, attention.lanes);
    attention.key_line = rounded_up(job->key_dim, LANES);
    attention.value_line = rounded_up(job->value_dim, STRIP);
    if (job->new_keys.data) cache_rows(job);
    memset(job->outputs + real * row_bytes, 0, (job->rows - real) * row_bytes);
    Queries unused;
    const int64_t tasks = job->requests * job->kv_heads * attention.tiles;
    return run_tasks(attend_queries, &attention, tasks, divide_scratch(&attention, 0, &unused),
                     threads);
}
