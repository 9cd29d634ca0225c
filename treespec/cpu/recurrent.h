/* The short convolution and the gated delta rule, over trees. A pass only reads their states. It
 * leaves each row's part in the registers, from which a commit advances the states along a path.
 * `targets/recurrent` has the same formulas in torch operations. */

#define TASK_CHANNELS 512
/* A decay below this counts as 0. It would lead to subnormal numbers, which are slow. */
#define MIN_DECAY 4e-18f

typedef struct {
    const ts_pass *pass;
    const ts_operand *given;
    ts_operand result;
    ts_array states; /* [requests][taps][channels], or [requests][heads][key_dim][value_dim] */
    int64_t taps, tasks; /* for each request */
} Recurrence;

/* One request's rows in the pass. */
typedef struct {
    const int64_t *parents;
    int64_t request, first, rows;
} Branches;

INLINE Branches branches_of(const Recurrence *job, int64_t task) {
    const ts_pass *pass = job->pass;
    const int64_t request = task / job->tasks, first = pass->starts[request];
    return (Branches){pass->parents + request * pass->width, request, first,
                      pass->starts[request + 1] - first};
}

/* Rows below 0 are the cached tokens, of which -1 is the last. */
INLINE int64_t row_before(Branches tree, int64_t row) {
    if (row <= 0) return row - 1;
    return tree.parents[row] >= 0 && tree.parents[row] < row ? tree.parents[row] : -1;
}

/* The last row of the request's accepted path, or -1 if it has none. */
INLINE int64_t last_row(const Recurrence *job, Branches tree) {
    const int64_t last = job->pass->last_rows[tree.request];
    return last < tree.rows ? last : -1;
}

INLINE void read_channels(
    const Recurrence *job, Branches tree, int64_t row, int64_t low, int64_t count, float *line) {
    const ts_array from = row < 0 ? job->states : job->given[0].array;
    const char *source = row < 0 ? line_at(from, tree.request, job->taps + row, 0)
                                 : line_at(from, tree.first + row, 0, 0);
    widen(line, source + low * bytes_of(from.dtype), count, from.dtype);
}

/* The operands are the rows and the weights, [channels * taps]. The activation is SiLU. */
TARGET static void convolve_channels(const void *given, int64_t index, void *scratch) {
    const Recurrence *job = given;
    const Branches tree = branches_of(job, index);
    const ts_array weights = job->given[1].array, outputs = job->result.array;
    const int64_t low = index % job->tasks * TASK_CHANNELS, taps = job->taps;
    const int64_t count = MIN(TASK_CHANNELS, job->result.size - low);
    float *sums = scratch, *line = sums + TASK_CHANNELS, *by_tap = line + TASK_CHANNELS;
    float *by_channel = by_tap + taps * TASK_CHANNELS;
    if (!tree.rows) return;
    widen(by_channel, weights.data + low * taps * bytes_of(weights.dtype), count * taps,
          weights.dtype);
    for (int64_t tap = 0; tap < taps; tap++)
        for (int64_t at = 0; at < count; at++)
            by_tap[tap * TASK_CHANNELS + at] = by_channel[at * taps + tap];
    for (int64_t row = 0; row < tree.rows; row++) {
        memset(sums, 0, 4 * TASK_CHANNELS);
        for (int64_t tap = taps - 1, from = row; tap >= 0; tap--, from = row_before(tree, from)) {
            read_channels(job, tree, from, low, count, line);
            for (int64_t at = 0; at < count; at++)
                sums[at] += line[at] * by_tap[tap * TASK_CHANNELS + at];
        }
        map_elements(TS_SILU, sums, 0, count, 0);
        narrow(line_at(outputs, tree.first + row, 0, 0) + low * bytes_of(outputs.dtype), sums,
               count, outputs.dtype);
    }
}

TARGET static void commit_channels(const void *given, int64_t index, void *scratch) {
    const Recurrence *job = given;
    const Branches tree = branches_of(job, index);
    const int64_t low = index % job->tasks * TASK_CHANNELS;
    const int64_t count = MIN(TASK_CHANNELS, job->result.size - low);
    float *lines = scratch;
    int64_t from = last_row(job, tree);
    if (from < 0) return;
    for (int64_t tap = job->taps - 1; tap >= 0; tap--, from = row_before(tree, from))
        read_channels(job, tree, from, low, count, lines + tap * TASK_CHANNELS);
    for (int64_t tap = 0; tap < job->taps; tap++)
        memcpy(line_at(job->states, tree.request, tap, 0) + 4 * low, lines + tap * TASK_CHANNELS,
               4 * count);
}

enum { QUERIES, KEYS, VALUES, RATES, STEPS, LOG_SCALES, STEP_BIASES, WRITES };

INLINE float dot(const float *a, const float *b, int64_t size) {
    Floats sums = splat(0);
    float sum = 0;
    for (int64_t at = 0; at < size; at += LANES) sums = fmadd(load(a + at), load(b + at), sums);
    for (int lane = 0; lane < LANES; lane++) sum += sums[lane];
    return sum;
}

INLINE void add_times(float *restrict sums, float factor, const float *line, int64_t size) {
    for (int64_t at = 0; at < size; at++) sums[at] += factor * line[at];
}

INLINE void read_unit_vector(float *line, ts_operand from, int64_t row, int64_t head, float length) {
    widen(line, line_at(from.array, row, head, 0), from.size, from.array.dtype);
    const float scale = length / sqrtf(dot(line, line, from.size) + 1e-6f);
    for (int64_t at = 0; at < from.size; at++) line[at] *= scale;
}

INLINE float number_at(ts_operand from, int64_t row, int64_t at) {
    const int64_t dtype = from.array.dtype;
    return ts_load_float(line_at(from.array, row, 0, 0) + at * bytes_of(dtype), dtype);
}

/* What a row does to a head's state: S <- decay * S + key * update'. It is kept for the commit. */
typedef struct {
    float *key, *update, *decay;
} Write;

INLINE Write write_of(const Recurrence *job, int64_t row, int64_t head) {
    float *key = (float *)line_at(job->given[WRITES].array, row, head, 0);
    return (Write){key, key + job->given[KEYS].size,
                   key + job->given[KEYS].size + job->given[VALUES].size};
}

INLINE float negligible_as_zero(float decay) { return decay < MIN_DECAY ? 0 : decay; }

INLINE int64_t delta_scratch(const Recurrence *job) {
    const int64_t keys = rounded_up(job->given[KEYS].size, LANES);
    const int64_t values = rounded_up(job->given[VALUES].size, STRIP);
    return 4 * (2 * job->pass->width * (keys + values) + (keys + 1) * values);
}

TARGET static void delta_rule_of_head(const void *shared, int64_t index, void *scratch) {
    const Recurrence *job = shared;
    const ts_operand *given = job->given;
    const Branches tree = branches_of(job, index);
    const int64_t head = index % job->tasks, key_head = head / (job->tasks / given[KEYS].heads);
    const int64_t key_dim = given[KEYS].size, value_dim = given[VALUES].size;
    const int64_t key_line = rounded_up(key_dim, LANES), line = rounded_up(value_dim, STRIP);
    if (!tree.rows) return;
    /* Each row has its key and then its query, and what the state gives for each. */
    const Matrix probes = {scratch, key_line, 1};
    const Matrix found = {probes.data + 2 * tree.rows * key_line, line, 1};
    float *value = found.data + 2 * tree.rows * line;
    Matrix state = {(float *)line_at(job->states, tree.request, head, 0), value_dim, 1};
    if (line != value_dim) {
        const Matrix padded = {memset(value + line, 0, 4 * key_dim * line), line, 1};
        for (int64_t at = 0; at < key_dim; at++)
            memcpy(padded.data + at * line, state.data + at * value_dim, 4 * value_dim);
        state = padded;
    }
    for (int64_t row = 0; row < tree.rows; row++) {
        float *key = probes.data + 2 * row * key_line;
        read_unit_vector(key, given[KEYS], tree.first + row, key_head, 1);
        read_unit_vector(key + key_line, given[QUERIES], tree.first + row, key_head,
                         1 / sqrtf(key_dim));
    }
    memset(found.data, 0, 8 * tree.rows * line);
    accumulate(probes, state, found, 2 * tree.rows, key_dim, line);

    const float scale = expf(number_at(given[LOG_SCALES], 0, head));
    for (int64_t row = 0; row < tree.rows; row++) {
        const int64_t at = tree.first + row;
        const Write own = write_of(job, at, head);
        const float *key = probes.data + 2 * row * key_line, *query = key + key_line;
        float *known = found.data + 2 * row * line, *output = known + line;
        const float step = number_at(given[STEPS], at, head) + number_at(given[STEP_BIASES], 0, head);
        *own.decay = negligible_as_zero(expf(-scale * (step > 20 ? step : log1pf(expf(step)))));

        float decay = 1;
        for (int64_t above = row; above >= 0; above = row_before(tree, above))
            decay = negligible_as_zero(decay * *write_of(job, tree.first + above, head).decay);
        for (int64_t column = 0; column < 2 * line; column++) known[column] *= decay;
        decay = *own.decay;
        for (int64_t above = row_before(tree, row); above >= 0; above = row_before(tree, above)) {
            const Write earlier = write_of(job, tree.first + above, head);
            const float *its_key = probes.data + 2 * above * key_line;
            add_times(known, decay * dot(key, its_key, key_dim), earlier.update, value_dim);
            add_times(output, decay * dot(query, its_key, key_dim), earlier.update, value_dim);
            decay = negligible_as_zero(decay * *earlier.decay);
        }

        const float rate = 1 / (1 + expf(-number_at(given[RATES], at, head)));
        widen(value, line_at(given[VALUES].array, at, head, 0), value_dim,
              given[VALUES].array.dtype);
        for (int64_t column = 0; column < value_dim; column++)
            own.update[column] = rate * (value[column] - known[column]);
        memcpy(own.key, key, 4 * key_dim);
        add_times(output, dot(query, key, key_dim), own.update, value_dim);
        narrow(line_at(job->result.array, at, head, 0), output, value_dim, job->result.array.dtype);
    }
}

TARGET static void commit_head(const void *shared, int64_t index, void *scratch) {
    const Recurrence *job = shared;
    const Branches tree = branches_of(job, index);
    const int64_t head = index % job->tasks, value_dim = job->given[VALUES].size;
    int64_t *path = scratch, length = 0;
    for (int64_t row = last_row(job, tree); row >= 0; row = row_before(tree, row))
        path[length++] = tree.first + row;
    for (int64_t at = 0; length && at < job->given[KEYS].size; at++) {
        float *restrict line = (float *)line_at(job->states, tree.request, head, at);
        for (int64_t depth = length - 1; depth >= 0; depth--) {
            const Write write = write_of(job, path[depth], head);
            const float decay = *write.decay, key = write.key[at];
            for (int64_t column = 0; column < value_dim; column++)
                line[column] = decay * line[column] + key * write.update[column];
        }
    }
}

TARGET static void run_recurrence(
    const ts_pass *pass, const ts_step *step, const ts_operand *given, ts_operand result, Team *team) {
    Recurrence job = {pass, given, result, pass->states[step->index], step->count};
    const bool commits = pass->last_rows;
    if (step->kind == TS_CONVOLVE) {
        job.tasks = ceil_div(result.size, TASK_CHANNELS);
        run_tasks(team, commits ? commit_channels : convolve_channels, &job,
                  pass->requests * job.tasks, 8 * (1 + job.taps) * TASK_CHANNELS,
                  8. * pass->rows * result.size * job.taps);
    } else {
        job.tasks = result.heads;
        run_tasks(team, commits ? commit_head : delta_rule_of_head, &job,
                  pass->requests * job.tasks, delta_scratch(&job),
                  (double)pass->rows * result.heads * result.size * given[KEYS].size);
    }
}
