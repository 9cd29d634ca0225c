// Accepting a path from the target's tokens, or from the argmax of its logits.
#include "argmax.cuh"
#include "walk.cuh"

// One warp per request.
TS_KERNEL(walk_tokens, ts_accept_job, 32) {
    const int64_t request = blockIdx.x;
    walk(job, request, [&](int64_t row, int64_t) { return ts_get(&job.target, request, row, 0); });
}

// One block for each part of each row of logits, so that even one request fills the GPU.
TS_KERNEL(scan_parts, ts_accept_job, 256) {
    const int64_t part = blockIdx.x % job.parts, at = blockIdx.x / job.parts;
    const int64_t start = part * job.vocabulary / job.parts;
    const int64_t end = (part + 1) * job.vocabulary / job.parts;
    ts_line line = ts_line_at(&job.target, at / job.tree.width, at % job.tree.width, end - start);
    line.data += start * line.stride;
    const Best best = block_argmax(line);
    if (threadIdx.x == 0) ((Best *)job.scratch)[blockIdx.x] = {best.key, start + best.index};
}

TS_INLINE Best best_of_parts(const Best *parts, int64_t count) {
    Best own = {-HIGHEST - 1, 0};
    for (int64_t part = threadIdx.x; part < count; part += blockDim.x)
        if (parts[part].key > own.key) own = parts[part];
    return block_best(own);
}

// One block per request. If scan_parts ran, the block combines the parts' results. Otherwise it
// finds the argmax of each row that it visits.
TS_KERNEL(walk_greedy, ts_accept_job, 1024) {
    const int64_t request = blockIdx.x;
    walk(job, request, [&](int64_t row, int64_t) {
        if (!job.parts)
            return block_argmax(ts_line_at(&job.target, request, row, job.vocabulary)).index;
        const int64_t first = (request * job.tree.width + row) * job.parts;
        return best_of_parts((const Best *)job.scratch + first, job.parts).index;
    });
}

// One block per row. It writes `job.parts` of the row's greatest logits to the scratch: first all
// rows' tokens, and then their values as doubles. Each thread offers only its best token, so of two
// that are a multiple of the block's size apart, the lesser is missed. That only costs a draft.
TS_KERNEL(shortlist, ts_accept_job, 1024) {
    const int64_t width = job.tree.width, first = blockIdx.x * job.parts;
    const ts_line line =
        ts_line_at(&job.target, blockIdx.x / width, blockIdx.x % width, job.vocabulary);
    const Best none = {-HIGHEST - 1, HIGHEST};
    Best own = none;
    for (int64_t token = threadIdx.x; token < line.size; token += blockDim.x) {
        const int64_t key = ts_load_key(line.data + token * line.stride, line.dtype);
        if (key > own.key) own = {key, token};
    }
    double *values = (double *)job.scratch + job.tree.requests * width * job.parts;
    for (int64_t rank = 0; rank < job.parts; rank++) {
        if (block_best(own).index != own.index || own.index == HIGHEST) continue;
        job.scratch[first + rank] = own.index, values[first + rank] = ts_float_at(&line, own.index);
        own = none;
    }
}
