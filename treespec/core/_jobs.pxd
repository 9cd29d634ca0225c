# Cython declarations for detail/types.h and detail/jobs.h, which the host and the kernels share.

from libc.stdint cimport int64_t, uint64_t


cdef extern from "treespec/detail/jobs.h" nogil:
    enum:
        TS_MAX_DIMS, TS_CACHE_LAYOUTS, TS_FEW_ARRAYS, TS_MANY_ARRAYS, TS_LISTED_END_TOKENS
        TS_STACKED_TREES, TS_CHUNKS, TS_SHARED_ROWS
    enum:
        TS_INT8, TS_INT16, TS_INT32, TS_INT64, TS_UINT8, TS_UINT16, TS_UINT32, TS_UINT64
        TS_FLOAT16, TS_BFLOAT16, TS_FLOAT32, TS_FLOAT64, TS_BOOL, TS_OTHER
    const int64_t TS_MAX_TOKEN, TS_MAX_PAGE

    ctypedef struct ts_array:
        char* data
        int64_t strides[3]
        int64_t dtype

    ctypedef struct ts_line:
        const char* data
        int64_t stride, dtype, size

    ctypedef struct ts_value:
        const char* data
        int64_t stride, dtype, integer
        double real

    ctypedef struct ts_tree:
        int64_t* tokens
        int64_t* parents
        int64_t* depths
        int64_t* sizes
        int64_t requests, width

    ctypedef struct ts_accepted:
        int64_t* rows
        int64_t* tokens
        int64_t* counts
        int64_t requests, width

    ctypedef struct ts_assign_job:
        ts_tree out
        ts_array tokens, parents

    ctypedef struct ts_stack_job:
        ts_tree out
        int64_t first, count
        ts_tree trees[TS_STACKED_TREES]

    ctypedef struct ts_accepted_job:
        ts_accepted out
        ts_array rows, tokens
        ts_value counts

    ctypedef struct ts_truncate_job:
        ts_accepted source, out
        ts_value limit
        ts_array end_tokens
        int64_t end_count
        int64_t listed[TS_LISTED_END_TOKENS]

    ctypedef struct ts_beams_job:
        ts_array beams, lengths, out
        ts_value root
        ts_tree tree
        int64_t beam_count, beam_length

    ctypedef struct ts_rows_job:
        ts_tree tree
        ts_array out
        ts_value position

    ctypedef struct ts_slots_job:
        ts_tree tree
        ts_array out, table
        ts_value past
        int64_t pages, page_size

    ctypedef struct ts_mask_job:
        ts_tree tree
        ts_array out, padding
        ts_value past
        int64_t columns, padding_columns, window, itemsize, tiles
        uint64_t visible, hidden

    ctypedef struct ts_accept_job:
        ts_tree tree
        ts_accepted out
        ts_array target
        int64_t vocabulary, parts
        int64_t* scratch

    ctypedef struct ts_sample_job:
        ts_accept_job walk
        ts_value seed, position, temperature, top_k, top_p, min_p
        ts_array draft
        int64_t replacement, traversal

    ctypedef struct ts_row_summary:
        pass

    ctypedef struct ts_fill_job:
        ts_tree out
        ts_array candidates
        ts_value root
        const int64_t* parents
        const int64_t* depths
        const int64_t* ranks
        const int64_t* lines
        int64_t size

    ctypedef struct ts_best_first_job:
        ts_tree out
        ts_array candidates, logprobs
        ts_value root, budget
        int64_t lines, top_k, nodes
        int64_t* scratch

    ctypedef struct ts_prune_job:
        ts_tree tree, out
        ts_array logprobs, rows
        ts_value budget
        int64_t* scratch

    ctypedef struct ts_slab:
        int64_t run_bytes, runs, unit, ndim
        int64_t shape[TS_MAX_DIMS - 1]
        int64_t source[TS_MAX_DIMS - 1]
        int64_t target[TS_MAX_DIMS - 1]

    ctypedef struct ts_unpack_job:
        ts_array values, rows, out
        ts_slab slab
        int64_t requests, width, beam_count, beam_length, clears

    ctypedef struct ts_cache_layout:
        ts_slab slab
        int64_t slots, page_size, request_stride, page_stride, slot_stride

    ctypedef struct ts_cache_array:
        char* data
        int64_t layout

    ctypedef struct ts_compact_job:
        ts_accepted accepted
        ts_value past
        ts_array slots
        int64_t arrays, tiles
        ts_cache_layout layouts[TS_CACHE_LAYOUTS]

    int64_t ts_ceil_div(int64_t a, int64_t b)
    int64_t ts_add(int64_t a, int64_t b)
    bint ts_in_range(int64_t index, int64_t size)
    double ts_load_real(const char* address, int64_t dtype)
    char* ts_address(const ts_array* array, int64_t request, int64_t i, int64_t j)
    int64_t ts_get(const ts_array* array, int64_t request, int64_t i, int64_t j)
    void ts_set(const ts_array* array, int64_t request, int64_t i, int64_t j, int64_t value)
    void ts_set_int64(const ts_array* array, int64_t request, int64_t i, int64_t j, int64_t value)
    ts_line ts_line_at(const ts_array* array, int64_t request, int64_t row, int64_t size)
    float ts_float_at(const ts_line* line, int64_t index)
    int64_t ts_integer(const ts_value* value, int64_t request)
    double ts_real(const ts_value* value, int64_t request)
    bint ts_slot_visible(const ts_mask_job* job, int64_t request, int64_t slot)
    bint ts_is_end_token(const ts_truncate_job* job, int64_t token)
    int64_t ts_limited_count(const ts_truncate_job* job, int64_t request)
    void ts_truncate_entry(const ts_truncate_job* job, int64_t request, int64_t i, int64_t count)
    void ts_pad_tree(ts_tree tree, int64_t request, int64_t size)
    void ts_stack_row(const ts_stack_job* job, int64_t index, int64_t row)
    int64_t ts_chunk_count(int64_t tokens)
    void ts_fill_row(const ts_fill_job* job, int64_t request, int64_t row)
    int64_t ts_cost(const ts_array* logprobs, int64_t request, int64_t i, int64_t j)
    int64_t ts_add_cost(int64_t a, int64_t b)
    int64_t ts_run_offset(const ts_slab* slab, const int64_t* strides, int64_t run)
    int64_t ts_slot_offset(const ts_cache_layout* layout, int64_t slot)
    int64_t ts_slot_of(const ts_compact_job* job, int64_t request, int64_t row)


cdef extern from "treespec/detail/gil.h":
    void* ts_release_gil(double work)
    void ts_restore_gil(void* state)


cdef inline bint is_token(int64_t value) noexcept nogil:
    return ts_in_range(value, TS_MAX_TOKEN + 1)


cdef inline int threads_for(int64_t items, int most) noexcept nogil:
    """A block size of whole warps, with a thread for each item, up to `most` threads."""
    return min(most, 32 * max(1, ts_ceil_div(items, 32)))
