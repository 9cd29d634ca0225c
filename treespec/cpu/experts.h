/* A mixture of experts. All the experts that a pass's rows pick are multiplied as one job. */

/* Picks the `count` likeliest experts by the softmax of `logits`, which it overwrites. */
TARGET static void pick_experts(float *logits, int64_t experts, int64_t count, bool renormalises,
                                int64_t *picked, float *weights) {
    float top = logits[0], total = 0, kept = 0;
    for (int64_t at = 1; at < experts; at++) top = MAX(top, logits[at]);
    for (int64_t at = 0; at < experts; at += LANES)
        store(logits + at, exp_of_negative(load(logits + at) - top));
    for (int64_t at = 0; at < experts; at++) total += logits[at];
    for (int64_t turn = 0; turn < count; turn++) {
        int64_t best = 0;
        for (int64_t at = 1; at < experts; at++) best = logits[at] > logits[best] ? at : best;
        picked[turn] = best, kept += weights[turn] = logits[best], logits[best] = -1;
    }
    for (int64_t turn = 0; turn < count; turn++) weights[turn] /= renormalises ? kept : total;
}

/* Multiplies each expert's rows of `inputs` by its matrix. They are in the order of the experts,
 * and `ends` has where each expert's end. */
TARGET static void multiply_experts(Team *team, ts_operand matrices, const int64_t *ends,
                                    int64_t experts, ts_factor *factors, char *inputs,
                                    char *outputs, const ts_step *upcoming) {
    const int64_t dtype = matrices.array.dtype;
    ts_product_job job = {{inputs, {matrices.size * bytes_of(dtype)}, dtype}, factors, 0,
                          ends[experts - 1], matrices.size, matrices.format};
    for (int64_t at = 0, first = 0; at < experts; first = ends[at++])
        if (ends[at] > first)
            factors[job.count++] = (ts_factor){line_at(matrices.array, at, 0, 0), 0, outputs,
                                               matrices.array.strides[1], matrices.heads, first,
                                               ends[at] - first};
    multiply_before(&job, upcoming, team);
}

/* The operands are the rows, the router's logits, and the experts' gate-and-up and down matrices. */
TARGET static void run_experts(const ts_step *step, const ts_operand *given, ts_operand result,
                               int64_t rows, const ts_step *upcoming, Team *team) {
    const ts_operand inputs = given[0], logits = given[1];
    const int64_t experts = logits.size, each = step->count, picks = rows * each;
    const int64_t size = inputs.size, inner = given[3].size, dtype = inputs.array.dtype;
    const int64_t bytes = bytes_of(dtype), line = rounded_up(MAX(size, experts), LANES);
    ts_factor *factors = reserve(team, TS_FOR_EXPERTS,
                                 experts * (sizeof(ts_factor) + 8) + 8 * line +
                                     picks * (12 + (size + 3 * inner) * bytes));
    if (!factors) return;
    int64_t *ends = (int64_t *)(factors + experts), *places = ends + experts;
    float *weights = (float *)(places + picks), *sums = weights + picks, *term = sums + line;
    char *sorted = (char *)(term + line), *widened = sorted + picks * size * bytes;
    char *activated = widened + picks * 2 * inner * bytes;

    memset(ends, 0, 8 * experts);
    for (int64_t row = 0; row < rows; row++) {
        widen(sums, line_at(logits.array, row, 0, 0), experts, dtype);
        pick_experts(sums, experts, each, step->numbers[0], places + row * each,
                     weights + row * each);
    }
    /* A counting sort. `places` goes from each pick's expert to its row in `sorted`. */
    for (int64_t at = 0; at < picks; at++) ends[places[at]]++;
    for (int64_t at = 0, total = 0; at < experts; at++) ends[at] = (total += ends[at]) - ends[at];
    for (int64_t at = 0; at < picks; at++) {
        places[at] = ends[places[at]]++;
        memcpy(sorted + places[at] * size * bytes, line_at(inputs.array, at / each, 0, 0),
               size * bytes);
    }

    multiply_experts(team, given[2], ends, experts, factors, sorted, widened, 0);
    const ts_array gates = {widened, {2 * inner * bytes}, dtype};
    const ts_array ups = {widened + inner * bytes, {2 * inner * bytes}, dtype};
    const ts_rowwise_job activation = {gates, {ups}, activated, dtype, step->function,
                                       {picks, 1, 1}, inner};
    map_rows(&activation, team);
    multiply_experts(team, given[3], ends, experts, factors, activated, sorted, upcoming);

    for (int64_t row = 0; row < rows; row++) {
        memset(sums, 0, 4 * line);
        for (int64_t at = row * each; at < (row + 1) * each; at++) {
            widen(term, sorted + places[at] * size * bytes, size, dtype);
            for (int64_t column = 0; column < size; column++)
                sums[column] += weights[at] * term[column];
        }
        narrow(line_at(result.array, row, 0, 0), sums, size, dtype);
    }
}
