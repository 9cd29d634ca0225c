/* Writing masks on the host, for the Python API and the C API alike.
 *
 * The loops take the job by value, so that the compiler knows that no store changes it. */
#ifndef TREESPEC_MASKS_H
#define TREESPEC_MASKS_H

#include "jobs.h"

TS_INLINE void ts_write_words(ts_rows_job job, int64_t dtype) {
    const int64_t width = job.tree.width, words = ts_ceil_div(width, 32);
    job.out.dtype = dtype;
    for (int64_t request = 0; request < job.tree.requests; request++) {
        for (int64_t row = 0; row < width; row++) {
            const int64_t parent = job.tree.parents[request * width + row];
            const bool inherits = ts_in_range(parent, row);
            for (int64_t word = 0; word < words; word++) {
                int64_t bits = inherits ? ts_get(&job.out, request, parent, word) : 0;
                bits |= (int64_t)(word == row >> 5) << (row & 31);
                ts_set(&job.out, request, row, word, bits);
            }
        }
    }
}

/* Writes ceil(width / 32) words for each row. An `out` of under 32 bits gets their low bits. */
static inline void ts_write_bit_mask(ts_rows_job job) {
    /* The usual type gets its own copy of the loop, which then has no branch on the type. */
    if (job.out.dtype == TS_INT32) ts_write_words(job, TS_INT32);
    else ts_write_words(job, job.out.dtype);
}

/* A boolean mask is 1 where visible. A float mask is 0 there, and its finite minimum elsewhere. */
static inline void ts_set_mask_dtype(ts_mask_job *job, int64_t dtype) {
    job->visible = dtype == TS_BOOL;
    if (dtype == TS_BOOL) job->itemsize = 1, job->hidden = 0;
    else if (dtype == TS_FLOAT16) job->itemsize = 2, job->hidden = 0xFBFF;
    else if (dtype == TS_BFLOAT16) job->itemsize = 2, job->hidden = 0xFF7F;
    else if (dtype == TS_FLOAT32) job->itemsize = 4, job->hidden = 0xFF7FFFFF;
    else job->itemsize = 8, job->hidden = 0xFFEFFFFFFFFFFFFFull;
}

typedef struct {
    char *data;
    int64_t stride, itemsize;
} ts_mask_row;

TS_INLINE void ts_mask_put(ts_mask_row line, int64_t column, uint64_t value) {
    char *address = line.data + column * line.stride;
    if (line.itemsize == 1) TS_AT(uint8_t, address) = (uint8_t)value;
    else if (line.itemsize == 2) TS_AT(uint16_t, address) = (uint16_t)value;
    else if (line.itemsize == 4) TS_AT(uint32_t, address) = (uint32_t)value;
    else TS_AT(uint64_t, address) = value;
}

static inline void ts_mask_fill(ts_mask_row line, int64_t start, int64_t end, uint64_t value) {
    char *first = line.data + start * line.stride;
    const int64_t size = (end - start) * line.itemsize;
    if (start >= end) return;
    if (line.stride != line.itemsize) {
        for (int64_t column = start; column < end; column++) ts_mask_put(line, column, value);
    } else if (line.itemsize == 1 || value == 0) {
        memset(first, (uint8_t)value, (size_t)size);
    } else {
        int64_t done = ts_min(end - start, 16);
        for (int64_t column = start; column < start + done; column++)
            ts_mask_put(line, column, value);
        for (done *= line.itemsize; done < size;) {
            int64_t step = ts_min(ts_min(done, size - done), 8192);
            memcpy(first + done, first, (size_t)step);
            done += step;
        }
    }
}

TS_INLINE void ts_mask_copy(ts_mask_row line, const char *source, int64_t columns) {
    if (line.stride == line.itemsize) {
        memcpy(line.data, source, (size_t)(columns * line.stride));
        return;
    }
    for (int64_t column = 0; column < columns; column++)
        memcpy(line.data + column * line.stride, source + column * line.stride,
               (size_t)line.itemsize);
}

/* Writes the root's mask over the cached slots, and returns how many of those are visible.
 * `first` gets the first slot inside the window. */
TS_INLINE int64_t ts_mask_prefix(const ts_mask_job *job, int64_t request, ts_mask_row line,
                                 int64_t past, int64_t *first) {
    int64_t slot = past, seen = 0;
    if (!job->padding.data) {
        seen = ts_min(past, job->window - 1);
        slot = past - seen;
        ts_mask_fill(line, slot, past, job->visible);
    }
    while (job->padding.data && slot > 0 && seen < job->window - 1) {
        bool visible = ts_slot_visible(job, request, --slot);
        ts_mask_put(line, slot, visible ? job->visible : job->hidden);
        seen += visible;
    }
    ts_mask_fill(line, 0, slot, job->hidden);
    *first = slot;
    return seen;
}

/* Hides the first visible slot in start..end: a full window slides by one key for each depth. */
TS_INLINE void ts_mask_hide_oldest(ts_mask_row line, int64_t start, int64_t end, uint64_t hidden) {
    for (int64_t column = start; column < end; column++) {
        /* Every byte of a float's hidden value is nonzero, and a boolean's is zero. */
        if ((line.data[column * line.stride] != 0) != (hidden != 0)) {
            ts_mask_put(line, column, hidden);
            return;
        }
    }
}

/* Writes the root's mask. Every other row copies its parent's mask, and unmasks its own slot. A
 * padding row copies the root's mask, and hides the root. */
static inline void ts_write_attention_mask(ts_mask_job job, int64_t request) {
    const int64_t width = job.tree.width;
    const int64_t *parents = job.tree.parents + request * width;
    const int64_t *depths = job.tree.depths + request * width;
    const int64_t past = ts_max(0, ts_min(ts_integer(&job.past, request), job.columns - width));
    ts_mask_row line = {ts_address(&job.out, request, 0, 0), job.out.strides[2], job.itemsize};
    int64_t first, seen = ts_mask_prefix(&job, request, line, past, &first);
    ts_mask_fill(line, past, job.columns, job.hidden);
    ts_mask_put(line, past, job.visible);
    for (int64_t row = 1; row < width; row++) {
        bool is_real = ts_in_range(parents[row], row);
        line.data = ts_address(&job.out, request, row, 0);
        ts_mask_copy(line, ts_address(&job.out, request, is_real ? parents[row] : 0, 0),
                     job.columns);
        ts_mask_put(line, past + row, job.visible);
        if (!is_real)
            ts_mask_put(line, past, job.hidden);
        else if (ts_add(depths[row], seen) >= job.window)
            ts_mask_hide_oldest(line, first, past + row, job.hidden);
    }
}

#endif
