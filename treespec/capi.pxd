# The C API for Cython: `from treespec.capi cimport ...`. treespec/treespec.h documents it.

from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t


cdef extern from "treespec/treespec.h" nogil:
    enum:
        TREESPEC_MAX_RANK
        TREESPEC_MAX_NODES
        TREESPEC_RANK_LIMIT
        TREESPEC_ROW_LIMIT
        TREESPEC_TEXT_LIMIT

    ctypedef enum treespec_status:
        TREESPEC_OK
        TREESPEC_BAD_SYNTAX
        TREESPEC_BAD_COUNT
        TREESPEC_TOO_MANY_NODES
        TREESPEC_TOO_LONG
        TREESPEC_BAD_SIZE
        TREESPEC_BAD_TOKEN

    ctypedef enum treespec_mask_type:
        TREESPEC_MASK_FLOAT16
        TREESPEC_MASK_BFLOAT16
        TREESPEC_MASK_FLOAT32
        TREESPEC_MASK_FLOAT64
        TREESPEC_MASK_BOOL

    ctypedef int64_t (*treespec_next_token)(
        void* context, int64_t row, int64_t depth) noexcept nogil

    treespec_status treespec_shape_check(
        const uint8_t* counts, int64_t spine_len, int max_rank, int64_t max_nodes)
    treespec_status treespec_shape_parse(
        const char* text, size_t length, int max_rank, int64_t max_nodes,
        uint8_t* counts, int64_t capacity, int64_t* spine_len)
    int64_t treespec_shape_width(const uint8_t* counts, int64_t spine_len)
    void treespec_shape_layout(
        const uint8_t* counts, int64_t spine_len, int64_t* parents, int64_t* depths, int64_t* ranks)
    int64_t TREESPEC_BEAM_SCRATCH(int64_t beam_count)
    treespec_status treespec_prefix_tree(
        const int64_t* beams, int64_t beam_count, int64_t beam_length, int32_t* scratch,
        int64_t* out)
    treespec_status treespec_pack_beams(
        const int64_t* beams, const int64_t* lengths, int64_t beam_count, int64_t beam_length,
        int64_t root, int64_t width, int32_t* scratch,
        int64_t* tokens, int64_t* parents, int64_t* depths, int64_t* beam_rows, int64_t* size)
    treespec_status treespec_bit_mask(const int64_t* parents, int64_t width, uint32_t* words)
    treespec_status treespec_attention_mask(
        const int64_t* parents, const int64_t* depths, int64_t width, int64_t past, int64_t length,
        const uint8_t* padding_mask, int64_t window, treespec_mask_type type, void* mask)
    int64_t treespec_find_child(
        const int64_t* tokens, const int64_t* parents, int64_t width, int64_t row, int64_t token)
    int64_t treespec_walk(
        const int64_t* tokens, const int64_t* parents, int64_t width,
        treespec_next_token next_token, void* context, int64_t* rows, int64_t* emitted)
    int64_t treespec_accept(
        const int64_t* tokens, const int64_t* parents, int64_t width,
        const int64_t* target_tokens, int64_t* rows, int64_t* emitted)
