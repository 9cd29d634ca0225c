/* The checked arguments of each operation. Cython fills a job, then runs it on the host or passes
 * it by value to a kernel, so the two sides cannot disagree about a type or a stride. */
#ifndef TREESPEC_JOBS_H
#define TREESPEC_JOBS_H

#include "types.h"

typedef struct {
    ts_tree out;
    ts_array tokens, parents; /* if left out, the tree becomes a root and padding */
} ts_assign_job;

/* Sets the root's parent and depth, pads the rows from `size` on, and records the size. */
TS_INLINE void ts_pad_tree(ts_tree tree, int64_t request, int64_t size) {
    const int64_t first = request * tree.width;
    tree.parents[first] = tree.depths[first] = 0;
    for (int64_t row = size; row < tree.width; row++) {
        tree.tokens[first + row] = tree.depths[first + row] = 0;
        tree.parents[first + row] = row;
    }
    tree.sizes[request] = size;
}

/* The trees' addresses are stored in the job itself, so that nothing is uploaded. */
#define TS_STACKED_TREES 64

typedef struct {
    ts_tree out;
    int64_t first, count; /* trees[i] becomes request first + i of `out`, for i below count */
    ts_tree trees[TS_STACKED_TREES];
} ts_stack_job;

TS_INLINE void ts_stack_row(const ts_stack_job *job, int64_t index, int64_t row) {
    const ts_tree *tree = &job->trees[index];
    int64_t at = (job->first + index) * job->out.width + row;
    bool given = row < tree->width;
    job->out.tokens[at] = given ? tree->tokens[row] : 0;
    job->out.parents[at] = given ? tree->parents[row] : row;
    job->out.depths[at] = given ? tree->depths[row] : 0;
    if (row == 0) job->out.sizes[job->first + index] = *tree->sizes;
}

typedef struct {
    ts_accepted out;
    ts_array rows, tokens; /* if left out, the path is the root alone */
    ts_value counts;
} ts_accepted_job;

/* For a kernel, end tokens given on the host are stored in the job, so that nothing is uploaded. */
#define TS_LISTED_END_TOKENS 64

typedef struct {
    ts_accepted source, out;
    ts_value limit;
    ts_array end_tokens; /* left out if they are in `listed` */
    int64_t end_count, listed[TS_LISTED_END_TOKENS];
} ts_truncate_job;

TS_INLINE bool ts_is_end_token(const ts_truncate_job *job, int64_t token) {
    for (int64_t i = 0; i < job->end_count; i++)
        if (token == (job->end_tokens.data ? ts_get(&job->end_tokens, 0, i, 0) : job->listed[i]))
            return true;
    return false;
}

TS_INLINE int64_t ts_limited_count(const ts_truncate_job *job, int64_t request) {
    int64_t count = ts_min(job->source.counts[request], job->source.width);
    return ts_max(0, ts_min(count, ts_integer(&job->limit, request)));
}

TS_INLINE void ts_truncate_entry(const ts_truncate_job *job, int64_t request, int64_t i,
                                 int64_t count) {
    int64_t at = request * job->out.width + i;
    job->out.rows[at] = i < count ? job->source.rows[at] : -1;
    job->out.tokens[at] = i < count ? job->source.tokens[at] : -1;
}

typedef struct {
    ts_array beams, lengths;
    ts_array out; /* the prefix tree, or beam_rows */
    ts_value root;
    ts_tree tree;
    int64_t beam_count, beam_length;
} ts_beams_job;

typedef struct {
    ts_tree tree;
    ts_array out;
    ts_value position;
} ts_rows_job;

#define TS_MAX_PAGE 0x7FFFFFFFll

typedef struct {
    ts_tree tree;
    ts_array out, table;
    ts_value past;
    int64_t pages, page_size;
} ts_slots_job;

typedef struct {
    ts_tree tree;
    ts_array out, padding;
    ts_value past;
    int64_t columns, padding_columns, window;
    int64_t itemsize;
    uint64_t visible, hidden; /* bit patterns */
    int64_t tiles;            /* blocks that share one row */
} ts_mask_job;

TS_INLINE bool ts_slot_visible(const ts_mask_job *job, int64_t request, int64_t slot) {
    if (!job->padding.data) return true;
    return slot < job->padding_columns &&
           ts_load_real(ts_address(&job->padding, request, slot, 0), job->padding.dtype) != 0;
}

typedef struct {
    ts_tree tree;
    ts_accepted out;
    ts_array target; /* tokens or logits */
    int64_t vocabulary;
    int64_t parts;    /* blocks that scanned each row ahead of the walk; 0 if none did */
    int64_t *scratch;
} ts_accept_job;

typedef struct {
    ts_accept_job walk;
    ts_value seed, position, temperature, top_k, top_p, min_p;
    ts_array draft;
    int64_t replacement, traversal;
} ts_sample_job;

/* Kernels cut a row of logits into at most TS_CHUNKS chunks, whose size is a multiple of
 * TS_CHUNK_UNIT. The first chunk may start up to 7 tokens before the row, so that 16-byte loads are
 * aligned. */
#define TS_CHUNKS 320 /* One thread per chunk. More threads would each have too few registers. */
#define TS_CHUNK_UNIT 256
TS_INLINE int64_t ts_chunk_size(int64_t tokens) {
    return TS_CHUNK_UNIT * ts_ceil_div(tokens + 7, TS_CHUNK_UNIT * TS_CHUNKS);
}

TS_INLINE int64_t ts_chunk_count(int64_t tokens) {
    return ((uint32_t)tokens + 6) / (uint32_t)ts_chunk_size(tokens) + 1;
}

/* One row's scratch for the kernels that sample all rows in parallel: each chunk's maximum and
 * total weight, and the token that was drawn. */
typedef struct {
    int32_t tops[TS_CHUNKS];
    int64_t weights[TS_CHUNKS], token;
} ts_row_summary;

typedef struct {
    ts_tree out;
    ts_array candidates;
    ts_value root;
    const int64_t *parents, *depths, *ranks, *lines; /* of the topology's `size` rows */
    int64_t size;
} ts_fill_job;

TS_INLINE void ts_fill_row(const ts_fill_job *job, int64_t request, int64_t row) {
    int64_t at = request * job->out.width + row;
    bool real = row < job->size;
    job->out.parents[at] = real ? job->parents[row] : row;
    job->out.depths[at] = real ? job->depths[row] : 0;
    if (row == 0) {
        job->out.tokens[at] = ts_integer(&job->root, request);
        job->out.sizes[request] = job->size;
    } else {
        job->out.tokens[at] =
            real ? ts_get(&job->candidates, request, job->lines[row], job->ranks[row]) : 0;
    }
}

/* A path's cost is minus its log-probability, in fixed point: sums are exact, so ties and order are
 * the same on every device, and no row costs less than its parent. NaN, -inf and any path whose
 * log-probability is below -4096 all cost TS_MAX_COST. */
#define TS_MAX_COST (1ll << 40)
TS_INLINE int64_t ts_cost(const ts_array *logprobs, int64_t request, int64_t i, int64_t j) {
    float logprob = ts_load_float(ts_address(logprobs, request, i, j), logprobs->dtype);
    uint32_t positive = ts_float_bits(logprob) <= 0x7F800000u;
    uint32_t bits = ts_float_bits(ts_capped(logprob, 4096)) & (positive - 1);
    return (int64_t)ts_round(ts_bits_float(bits) * (float)(1 << 28));
}

TS_INLINE int64_t ts_add_cost(int64_t a, int64_t b) { return ts_min(a + b, TS_MAX_COST); }

/* Kernels keep up to this many rows, or candidates, in shared memory. */
#define TS_SHARED_ROWS 1024

typedef struct {
    ts_tree out;
    ts_array candidates, logprobs;
    ts_value root, budget;
    int64_t lines, top_k, nodes;
    int64_t *scratch;
} ts_best_first_job;

typedef struct {
    ts_tree tree, out;
    ts_array logprobs, rows;
    ts_value budget;
    int64_t *scratch;
} ts_prune_job;

/* The bytes of one cache slot or one row of values: `runs` contiguous pieces of `run_bytes`. */
typedef struct {
    int64_t run_bytes, runs;
    int64_t unit; /* the widest access, up to 16 bytes, that every address allows */
    int64_t ndim;
    int64_t shape[TS_MAX_DIMS - 1], source[TS_MAX_DIMS - 1], target[TS_MAX_DIMS - 1];
} ts_slab;

TS_INLINE int64_t ts_run_offset(const ts_slab *slab, const int64_t *strides, int64_t run) {
    int64_t offset = 0;
    for (int64_t axis = slab->ndim - 1; axis > 0; axis--) {
        offset += run % slab->shape[axis] * strides[axis];
        run /= slab->shape[axis];
    }
    return slab->ndim ? offset + run * strides[0] : 0;
}

typedef struct {
    ts_array values, rows, out;
    ts_slab slab;
    int64_t requests, width, beam_count, beam_length;
    int64_t clears; /* if set, a row index out of range gives zeros; otherwise it is skipped */
} ts_unpack_job;

typedef struct {
    ts_slab slab;
    int64_t slots, page_size;
    int64_t request_stride, page_stride, slot_stride;
} ts_cache_layout;

TS_INLINE int64_t ts_slot_offset(const ts_cache_layout *layout, int64_t slot) {
    if (slot < layout->page_size) return slot * layout->slot_stride;
    return slot / layout->page_size * layout->page_stride +
           slot % layout->page_size * layout->slot_stride;
}

typedef struct {
    char *data;
    int64_t layout;
} ts_cache_array;

/* The arrays' addresses follow this job in the kernel's parameters, so nothing is uploaded.
 * Kernel parameters may take up to 4 KiB on any driver, and up to 32 KiB from CUDA 12.1 on. */
#define TS_CACHE_LAYOUTS 4
#define TS_FEW_ARRAYS 184
#define TS_MANY_ARRAYS 1976

typedef struct {
    ts_accepted accepted;
    ts_value past;
    ts_array slots; /* left out for a dense cache */
    int64_t arrays, tiles;
    ts_cache_layout layouts[TS_CACHE_LAYOUTS];
} ts_compact_job;

TS_INLINE int64_t ts_slot_of(const ts_compact_job *job, int64_t request, int64_t row) {
    if (job->slots.data) return ts_get(&job->slots, request, row, 0);
    int64_t past = ts_integer(&job->past, request);
    return past < 0 ? -1 : ts_add(past, row);
}

#endif
