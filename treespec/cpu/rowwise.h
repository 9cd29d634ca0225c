/* Norms, rotations and activations. The last elements of a line go through the same code as the
 * rest. torch instead computes them with scalar functions, which round differently. */

#define TASK_ELEMENTS 16384

INLINE void normalise(float *line, const float *weight, int64_t size, float epsilon, float offset) {
    Floats squares = splat(0);
    for (int64_t at = 0; at < size; at += LANES)
        squares = fmadd(load(line + at), load(line + at), squares);
    float sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += squares[lane];
    const float scale = 1 / _mm_sqrt_ss(_mm_set_ss(sum / size + epsilon))[0];
    for (int64_t at = 0; at < size; at += LANES)
        store(line + at, load(line + at) * scale * (offset + load(weight + at)));
}

/* Element i is rotated together with element i + size / 2. */
INLINE void rotate(float *restrict line, const float *cosines, const float *sines, int64_t size) {
    float *restrict upper = line + size / 2;
    for (int64_t at = 0; at < size / 2; at++) {
        const float x = line[at], y = upper[at];
        line[at] = x * cosines[at] - y * sines[at];
        upper[at] = y * cosines[size / 2 + at] + x * sines[size / 2 + at];
    }
}

INLINE Floats sigmoid(Floats x) {
    const Floats decay = exp_of_negative(-magnitude(x));
    return CHOOSE(x < 0, decay, splat(1)) / (1 + decay);
}

/* The standard normal distribution function, by Abramowitz and Stegun's 26.2.17, to 1e-7. */
INLINE Floats normal_cdf(Floats x) {
    static const float series[] = {-1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f, 0};
    const Floats t = 1 / fmadd(magnitude(x), splat(0.2316419f), splat(1));
    Floats sum = splat(1.330274429f);
    UNROLLED for (int term = 0; term < 5; term++) sum = fmadd(sum, t, splat(series[term]));
    const Floats tail = 0.3989422804f * exp_of_negative(-0.5f * x * x) * sum;
    return CHOOSE(x < 0, tail, 1 - tail);
}

INLINE void map_elements(
    int64_t function, float *line, const float *operand, int64_t size, float number) {
    for (int64_t at = 0; at < size; at += LANES) {
        Floats x = load(line + at);
        if (function == TS_ADD) x += load(operand + at) * number;
        else if (function == TS_SCALE) x *= number;
        else if (function == TS_DIVIDE) x /= number;
        else if (function == TS_SIGMOID) x = sigmoid(x);
        else if (function == TS_TANH) x = soft_capped(x, 1);
        else if (function == TS_SILU) x *= sigmoid(x);
        else if (function == TS_GELU) x *= normal_cdf(x);
        else x *= sigmoid(1.5957691216f * fmadd(0.044715f * x * x, x, x));
        store(line + at, x);
    }
}

INLINE int64_t lines_in_task(const ts_rowwise_job *job) {
    return ceil_div(TASK_ELEMENTS, job->size);
}

INLINE int64_t lines_of(const ts_rowwise_job *job) {
    return job->counts[0] * job->counts[1] * job->counts[2];
}

TARGET static void map_lines(const void *given, int64_t index, void *scratch) {
    const ts_rowwise_job *job = given;
    const int64_t *counts = job->counts, size = job->size, function = job->function;
    const int64_t each = lines_in_task(job), padded = rounded_up(size, LANES);
    float *line = scratch, *first = line + padded, *second = first + padded;
    for (int64_t at = index * each; at < MIN((index + 1) * each, lines_of(job)); at++) {
        const int64_t i = at / (counts[1] * counts[2]), j = at / counts[2] % counts[1],
                      k = at % counts[2];
        char *target = job->outputs + at * size * bytes_of(job->dtype);
        widen(line, line_at(job->inputs, i, j, k), size, job->inputs.dtype);
        for (int which = 0; which < 2 && job->operands[which].data; which++)
            widen(first + which * padded, line_at(job->operands[which], i, j, k),
                  function == TS_ROTATE ? job->rotated : size, job->operands[which].dtype);
        if (function == TS_RMS_NORM) normalise(line, first, size, job->numbers[0], job->numbers[1]);
        else if (function == TS_ROTATE) rotate(line, first, second, job->rotated);
        else map_elements(function, line, first, size, job->numbers[0]);
        if (function >= TS_SILU && job->operands[0].data) {
            narrow((char *)second, line, size, job->dtype);
            widen(line, (char *)second, size, job->dtype);
            for (int64_t element = 0; element < size; element++) line[element] *= first[element];
        }
        narrow(target, line, size, job->dtype);
    }
}

TARGET static void map_rows(const void *given, Team *team) {
    const ts_rowwise_job *job = given;
    run_tasks(team, map_lines, job, ceil_div(lines_of(job), lines_in_task(job)),
              12 * rounded_up(job->size, LANES), (double)lines_of(job) * job->size);
}
