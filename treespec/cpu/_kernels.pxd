from libc.stdint cimport int64_t

from treespec.core._arrays cimport View
from treespec.core._jobs cimport ts_array


cdef extern from "kernels.h" nogil:
    ctypedef bint flag "bool"

    enum:
        TS_RMS_NORM, TS_ROTATE, TS_ADD, TS_SCALE, TS_DIVIDE
        TS_SILU, TS_GELU, TS_GELU_TANH, TS_SIGMOID, TS_TANH
        TS_EMBED, TS_PRODUCT, TS_ROWWISE, TS_ATTEND, TS_EXPERTS, TS_CONVOLVE, TS_DELTA_RULE
        TS_SELECT, TS_DEPTH_FIRST, TS_FOUR_BITS, TS_PANEL, TS_GROUP

    ctypedef void (*ts_parallel)(void (*)(void*), void*, unsigned, unsigned)

    ctypedef struct ts_threads:
        ts_parallel parallel
        int64_t count

    ctypedef struct ts_scratch:
        pass

    ctypedef struct ts_factor:
        const char* weights
        const char* bias
        char* outputs
        int64_t stride, columns, first_row, rows

    ctypedef struct ts_product_job:
        ts_array inputs
        const ts_factor* factors
        int64_t count, rows, depth, format

    ctypedef struct ts_block:
        pass

    ctypedef struct ts_packing_job:
        ts_array weights
        ts_block* blocks
        int64_t count, columns, depth

    ctypedef struct ts_attention_job:
        ts_array query, keys, values, new_keys, new_values, tree_mask, key_mask
        char* outputs
        const int64_t* starts
        const int64_t* past
        const int64_t* first
        const int64_t* depths
        const float* sinks
        int64_t requests, rows, span, width, size, heads, kv_heads, slots, key_dim, value_dim
        int64_t window
        float scale, softcap

    ctypedef struct ts_rowwise_job:
        ts_array inputs
        ts_array operands[2]
        char* outputs
        int64_t dtype, function, size, rotated
        int64_t counts[3]
        float numbers[2]

    ctypedef struct ts_operand:
        ts_array array
        int64_t in_register, offset, heads, size, format

    ctypedef struct ts_step:
        int64_t kind, function, index, count
        ts_operand result
        ts_operand operands[8]
        float numbers[2]

    ctypedef struct ts_pass:
        const ts_step* steps
        char** registers
        const int64_t* tokens
        const int64_t* scored
        const ts_attention_job* attentions
        const ts_array* states
        const int64_t* starts
        const int64_t* parents
        const int64_t* last_rows
        int64_t count, rows, scored_count, requests, width
        double multiplications

    ctypedef struct ts_kernels:
        const char* name
        flag (*multiply)(const ts_product_job*, ts_threads) noexcept nogil
        flag (*pack)(const ts_packing_job*, ts_threads) noexcept nogil
        flag (*attend)(const ts_attention_job*, ts_threads) noexcept nogil
        flag (*map_rows)(const ts_rowwise_job*, ts_threads) noexcept nogil
        flag (*run_pass)(const ts_pass*, ts_threads, ts_scratch*) noexcept nogil

    const ts_kernels* ts_supported_kernels(int index)
    int64_t dense_format(int64_t dtype)
    void ts_free_scratch(ts_scratch* scratch)


cdef extern from *:
    void prefetch "__builtin_prefetch"(const void* address) noexcept nogil


cdef const ts_kernels* kernels

cdef ts_threads torch_threads() except *
cdef bint describe(object tensor, View* v) except -1
cdef bint describe_any(object array, View* v) except -1
cdef bint has_unit_stride(const View* v) noexcept
cdef bint is_float(const View* v) noexcept
cdef ts_array as_array(const View* v, int axes) noexcept
cdef int64_t count_rows(const View* v) noexcept
cdef int check_memory(bint has_memory) except -1
cdef const int64_t* int64_data(object integers, int64_t count) except? NULL
cdef bint read_cache(ts_attention_job* job, object keys, object values, int dtype) except -1
cdef bint read_layout(ts_attention_job* job, object layout) except -1
