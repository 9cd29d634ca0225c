/* Runs a model's whole pass, step by step, in one parallel region. It calls the other kernels, so
 * its results are bit-identical to theirs. */

INLINE ts_operand located(const ts_pass *pass, ts_operand value) {
    if (value.in_register) value.array.data = pass->registers[value.in_register] + value.offset;
    return value;
}

/* The first product from `step` on, unless experts come before it, whose weights are not known. */
INLINE const ts_step *next_product(const ts_pass *pass, const ts_step *step) {
    for (; step < pass->steps + pass->count && step->kind != TS_EXPERTS; step++)
        if (step->kind == TS_PRODUCT) return step;
    return 0;
}

/* Runs the products from `steps` on that have the same inputs as one job, and returns how many. */
TARGET static int64_t run_products(
    const ts_pass *pass, const ts_step *steps, int64_t rows, Team *team) {
    const ts_operand inputs = located(pass, steps->operands[0]);
    const int64_t count = MIN(MAX_FACTORS, steps->count);
    ts_factor factors[MAX_FACTORS];
    for (int64_t at = 0; at < count; at++) {
        const ts_operand weights = steps[at].operands[1];
        factors[at] = (ts_factor){weights.array.data, steps[at].operands[2].array.data,
                                  located(pass, steps[at].result).array.data,
                                  weights.array.strides[1], weights.heads, 0, rows};
    }
    const ts_product_job job = {inputs.array, factors, count, rows, inputs.size,
                                steps->operands[1].format};
    multiply_before(&job, next_product(pass, steps + count), team);
    return count;
}

/* The same memory as [1][heads][rows][size], as attention indexes it. */
INLINE ts_array by_head(ts_operand value) {
    const ts_array array = value.array;
    return (ts_array){array.data, {0, array.strides[1], array.strides[0]}, array.dtype};
}

TARGET static void run_attention(
    const ts_pass *pass, const ts_step *step, const ts_operand *given, ts_operand result, Team *team) {
    ts_attention_job job = pass->attentions[step->index];
    job.query = by_head(given[0]), job.new_keys = by_head(given[1]);
    job.new_values = by_head(given[2]), job.outputs = result.array.data;
    job.scale = step->numbers[0], job.softcap = step->numbers[1];
    attend(&job, team);
}

TARGET static void gather(ts_operand from, const int64_t *indices, int64_t count, ts_operand result) {
    for (int64_t row = 0; row < count; row++)
        memcpy(line_at(result.array, row, 0, 0), line_at(from.array, indices[row], 0, 0),
               result.size * bytes_of(result.array.dtype));
}

TARGET static void lead_pass(const void *call, Team *team) {
    const ts_pass *pass = call;
    int64_t rows = pass->rows;
    for (int64_t at = 0; at < pass->count && rows && team->has_memory; at++) {
        const ts_step *step = &pass->steps[at];
        const bool is_recurrent = step->kind == TS_CONVOLVE || step->kind == TS_DELTA_RULE;
        if (pass->last_rows && !is_recurrent) continue;
        if (step->kind == TS_PRODUCT) {
            at += run_products(pass, step, rows, team) - 1;
            continue;
        }
        const ts_operand result = located(pass, step->result);
        ts_operand given[TS_OPERANDS];
        for (int index = 0; index < TS_OPERANDS; index++)
            given[index] = located(pass, step->operands[index]);
        if (step->kind == TS_ROWWISE) {
            const ts_rowwise_job job = {
                given[0].array, {given[1].array, given[2].array}, result.array.data,
                result.array.dtype, step->function, {rows, result.heads, 1}, result.size,
                given[1].size, {step->numbers[0], step->numbers[1]}};
            map_rows(&job, team);
        } else if (is_recurrent) {
            run_recurrence(pass, step, given, result, team);
        } else if (step->kind == TS_ATTEND) {
            run_attention(pass, step, given, result, team);
        } else if (step->kind == TS_EXPERTS) {
            run_experts(step, given, result, rows, next_product(pass, step + 1), team);
        } else if (step->kind == TS_EMBED) {
            if (pass->tokens) gather(given[0], pass->tokens, rows, result);
        } else {
            gather(given[0], pass->scored, rows = pass->scored_count, result);
        }
    }
}
