/* The C API of treespec: shapes, prefix trees, masks and the accept walk.
 *
 * Header only. Nothing here allocates, keeps state or needs Python, and the Python API runs this
 * same code. Compile with the include path that treespec.get_include() gives.
 *
 * A tree is two arrays of `width` entries. Row 0 is the root and its own parent. Every other row
 * has a lower parent, or is its own parent and so is padding. Arrays are contiguous, and a call's
 * results must not overlap its other arrays.
 */
#ifndef TREESPEC_H
#define TREESPEC_H

#include <stddef.h>
#include <stdint.h>

#include "detail/beams.h"
#include "detail/masks.h"

#define TREESPEC_MAX_RANK 4  /* the default limit on nodes at one depth */
#define TREESPEC_MAX_NODES 7 /* the default limit on nodes in a shape */
#define TREESPEC_RANK_LIMIT 15
#define TREESPEC_ROW_LIMIT 65536
#define TREESPEC_TEXT_LIMIT 4096

typedef enum {
    TREESPEC_OK = 0,
    TREESPEC_BAD_SYNTAX = 1,     /* not whole numbers between commas */
    TREESPEC_BAD_COUNT = 2,      /* a count outside 1..max_rank, or no count at all */
    TREESPEC_TOO_MANY_NODES = 3, /* the counts add up to more than max_nodes */
    TREESPEC_TOO_LONG = 4,       /* text past TREESPEC_TEXT_LIMIT, or more depths than fit */
    TREESPEC_BAD_SIZE = 5,       /* a size, a length or a mask's type outside its range */
    TREESPEC_BAD_TOKEN = 6       /* a token outside 0..2^32 - 1 */
} treespec_status;

/* Internal: the first byte at or after `at` that does not start UTF-8 white space. */
static inline size_t ts_skip_space(const unsigned char *text, size_t at, size_t length) {
    while (at < length) {
        uint32_t one = text[at];
        uint32_t two = at + 1 < length ? one << 8 | text[at + 1] : 0;
        uint32_t three = at + 2 < length ? two << 8 | text[at + 2] : 0;
        if (one == ' ' || (one >= '\t' && one <= '\r'))
            at += 1;
        else if (two == 0xC285 || two == 0xC2A0)
            at += 2;
        else if ((three >= 0xE28080 && three <= 0xE2808A) || three == 0xE19A80 ||
                 three == 0xE280A8 || three == 0xE280A9 || three == 0xE280AF ||
                 three == 0xE2819F || three == 0xE38080)
            at += 3;
        else
            break;
    }
    return at;
}

/* Whether counts[0..spine_len) is a shape within the limits. */
static inline treespec_status treespec_shape_check(const uint8_t *counts, int64_t spine_len,
                                                   int max_rank, int64_t max_nodes) {
    int64_t nodes = 0;
    if (spine_len < 1) return TREESPEC_BAD_COUNT;
    for (int64_t depth = 0; depth < spine_len; depth++) {
        if (counts[depth] < 1 || counts[depth] > max_rank || counts[depth] > TREESPEC_RANK_LIMIT)
            return TREESPEC_BAD_COUNT;
        nodes += counts[depth];
    }
    return nodes > max_nodes || nodes >= TREESPEC_ROW_LIMIT ? TREESPEC_TOO_MANY_NODES : TREESPEC_OK;
}

/* Reads UTF-8 text such as "1,2,2,2" into `counts`, which has room for `capacity` depths.
 * `*spine_len` is set only on success. */
static inline treespec_status treespec_shape_parse(const char *text, size_t length, int max_rank,
                                                   int64_t max_nodes, uint8_t *counts,
                                                   int64_t capacity, int64_t *spine_len) {
    const unsigned char *bytes = (const unsigned char *)text;
    int64_t depths = 0;
    if (length > TREESPEC_TEXT_LIMIT) return TREESPEC_TOO_LONG;
    for (size_t at = 0; at <= length; at++) {
        at = ts_skip_space(bytes, at, length);
        if (at < length && bytes[at] == '+') at++;
        size_t first_digit = at;
        int count = 0;
        for (; at < length && bytes[at] >= '0' && bytes[at] <= '9'; at++) {
            count = count * 10 + (bytes[at] - '0');
            if (count > UINT8_MAX) count = UINT8_MAX;
        }
        if (at == first_digit) return TREESPEC_BAD_SYNTAX;
        at = ts_skip_space(bytes, at, length);
        if (at < length && bytes[at] != ',') return TREESPEC_BAD_SYNTAX;
        if (depths >= capacity) return TREESPEC_TOO_LONG;
        counts[depths++] = (uint8_t)count;
    }
    treespec_status status = treespec_shape_check(counts, depths, max_rank, max_nodes);
    if (status == TREESPEC_OK) *spine_len = depths;
    return status;
}

/* The verify width of a shape: its nodes and the root. */
static inline int64_t treespec_shape_width(const uint8_t *counts, int64_t spine_len) {
    int64_t width = 1;
    for (int64_t depth = 0; depth < spine_len; depth++) width += counts[depth];
    return width;
}

/* Lays out a valid shape: the root, the spine, then the hedges by depth and rank. Ranks count from
 * 0. Each array takes treespec_shape_width() entries. */
static inline void treespec_shape_layout(const uint8_t *counts, int64_t spine_len, int64_t *parents,
                                         int64_t *depths, int64_t *ranks) {
    int64_t next_hedge = 1 + spine_len;
    parents[0] = depths[0] = ranks[0] = 0;
    for (int64_t depth = 1; depth <= spine_len; depth++) {
        for (int rank = 0; rank < counts[depth - 1]; rank++) {
            int64_t row = rank == 0 ? depth : next_hedge++;
            parents[row] = depth - 1;
            depths[row] = depth;
            ranks[row] = rank;
        }
    }
}

/* The number of int32_t that the two functions below need as `scratch`. */
#define TREESPEC_BEAM_SCRATCH(beam_count) TS_TRIE_WORDS(beam_count)

/* Internal: a contiguous table with `columns` items in a row. */
static inline ts_array ts_table(const void *data, int64_t dtype, int64_t itemsize,
                                int64_t columns) {
    ts_array array = {(char *)(uintptr_t)data, {0, itemsize * columns, itemsize}, dtype};
    return array;
}

/* Internal: one tree's arrays, of which the callee writes only those that were writable. */
static inline ts_tree ts_one_tree(const int64_t *tokens, const int64_t *parents,
                                  const int64_t *depths, int64_t *size, int64_t width) {
    ts_tree tree = {(int64_t *)(uintptr_t)tokens, (int64_t *)(uintptr_t)parents,
                    (int64_t *)(uintptr_t)depths, size, 1, width};
    return tree;
}

/* Internal: checks one request's beams, and describes them in `job`. */
static inline treespec_status ts_read_beams(const int64_t *beams, const int64_t *lengths,
                                            int64_t count, int64_t length, int64_t *out,
                                            ts_beams_job *job) {
    int64_t fault[3];
    if (!ts_in_range(count, TREESPEC_ROW_LIMIT + 1) ||
        !ts_in_range(length, TREESPEC_ROW_LIMIT + 1) || count * length > TREESPEC_ROW_LIMIT)
        return TREESPEC_BAD_SIZE;
    for (int64_t beam = 0; lengths && beam < count; beam++)
        if (!ts_in_range(lengths[beam], length + 1)) return TREESPEC_BAD_SIZE;
    memset(job, 0, sizeof *job);
    job->beams = ts_table(beams, TS_INT64, 8, length);
    job->lengths = ts_table(lengths, TS_INT64, 8, 1);
    job->out = ts_table(out, TS_INT64, 8, length);
    job->beam_count = count;
    job->beam_length = length;
    return ts_beam_tokens_valid(*job, 1, fault) ? TREESPEC_OK : TREESPEC_BAD_TOKEN;
}

/* For each token of `beams`, writes the index of the first beam that matches up to that token.
 * `beams` and `out` are both [beam_count, beam_length], with at most TREESPEC_ROW_LIMIT entries. */
static inline treespec_status treespec_prefix_tree(const int64_t *beams, int64_t beam_count,
                                                   int64_t beam_length, int32_t *scratch,
                                                   int64_t *out) {
    ts_beams_job job;
    treespec_status status = ts_read_beams(beams, NULL, beam_count, beam_length, out, &job);
    if (status != TREESPEC_OK) return status;
    ts_trie trie = ts_trie_in(scratch, beam_count);
    ts_find_forks(job, 0, trie);
    ts_write_prefix_tree(job, 0, trie);
    return TREESPEC_OK;
}

/* Merges `beams`, [beam_count, beam_length], into a tree of `width` rows below `root`. Nodes that
 * do not fit are dropped, and `*size` gets the number of rows that are not padding. `beam_rows`
 * has the shape of `beams`, and gets each token's row, or 0 for a token that was left out.
 * `lengths` is NULL, or has each beam's number of tokens. */
static inline treespec_status treespec_pack_beams(const int64_t *beams, const int64_t *lengths,
                                                  int64_t beam_count, int64_t beam_length,
                                                  int64_t root, int64_t width, int32_t *scratch,
                                                  int64_t *tokens, int64_t *parents,
                                                  int64_t *depths, int64_t *beam_rows,
                                                  int64_t *size) {
    ts_beams_job job;
    if (width < 1 || width > TREESPEC_ROW_LIMIT) return TREESPEC_BAD_SIZE;
    if (!ts_in_range(root, TS_MAX_TOKEN + 1)) return TREESPEC_BAD_TOKEN;
    treespec_status status =
        ts_read_beams(beams, lengths, beam_count, beam_length, beam_rows, &job);
    if (status != TREESPEC_OK) return status;
    job.root.integer = root;
    job.tree = ts_one_tree(tokens, parents, depths, size, width);
    ts_trie trie = ts_trie_in(scratch, beam_count);
    ts_find_forks(job, 0, trie);
    ts_write_packed_tree(job, 0, trie);
    return TREESPEC_OK;
}

/* Writes which rows each row sees into `words`, [width, ceil(width / 32)], low bit first. */
static inline treespec_status treespec_bit_mask(const int64_t *parents, int64_t width,
                                                uint32_t *words) {
    ts_rows_job job;
    if (width < 1 || width > TREESPEC_ROW_LIMIT) return TREESPEC_BAD_SIZE;
    memset(&job, 0, sizeof job);
    job.tree = ts_one_tree(NULL, parents, NULL, NULL, width);
    job.out = ts_table(words, TS_INT32, 4, ts_ceil_div(width, 32));
    ts_write_bit_mask(job);
    return TREESPEC_OK;
}

/* A boolean mask has a byte for each slot, which is 1 where visible. A float mask is additive: 0
 * where visible, and the type's finite minimum elsewhere. */
typedef enum {
    TREESPEC_MASK_FLOAT16 = TS_FLOAT16,
    TREESPEC_MASK_BFLOAT16 = TS_BFLOAT16,
    TREESPEC_MASK_FLOAT32 = TS_FLOAT32,
    TREESPEC_MASK_FLOAT64 = TS_FLOAT64,
    TREESPEC_MASK_BOOL = TS_BOOL
} treespec_mask_type;

/* Writes which cache slots each row sees into `mask`, [width, length]: the `past` slots, its
 * ancestors and itself. `length` is at least past + width. `padding_mask` is NULL, or has `past`
 * bytes that are nonzero where visible. If `window` is not 0, a row sees only the keys that are
 * fewer than `window` positions behind it. */
static inline treespec_status treespec_attention_mask(const int64_t *parents, const int64_t *depths,
                                                      int64_t width, int64_t past, int64_t length,
                                                      const uint8_t *padding_mask, int64_t window,
                                                      treespec_mask_type type, void *mask) {
    ts_mask_job job;
    if (width < 1 || width > TREESPEC_ROW_LIMIT || length < width || length > INT64_MAX / 8 ||
        !ts_in_range(past, length - width + 1) || window < 0 ||
        !ts_in_range((int64_t)type - TS_FLOAT16, TS_OTHER - TS_FLOAT16))
        return TREESPEC_BAD_SIZE;
    memset(&job, 0, sizeof job);
    ts_set_mask_dtype(&job, type);
    job.tree = ts_one_tree(NULL, parents, depths, NULL, width);
    job.out = ts_table(mask, type, job.itemsize, length);
    job.padding = ts_table(padding_mask, TS_UINT8, 1, 1);
    job.past.integer = job.padding_columns = past;
    job.columns = length;
    job.window = window ? window : INT64_MAX;
    ts_write_attention_mask(job, 0);
    return TREESPEC_OK;
}

/* The lowest child of `row` that holds `token`, or -1. */
static inline int64_t treespec_find_child(const int64_t *tokens, const int64_t *parents,
                                          int64_t width, int64_t row, int64_t token) {
    for (int64_t child = row + 1; child < width; child++)
        if (tokens[child] == token && parents[child] == row) return child;
    return -1;
}

/* The target's token after `row`, which is at `depth`. A negative result ends the walk there. */
typedef int64_t (*treespec_next_token)(void *context, int64_t row, int64_t depth);

/* Follows the target's tokens down from the root, calling `next_token` only for the visited rows.
 * Writes those rows to `rows`, and the token after each to `emitted`. Both need room for `width`
 * entries. Returns the number of rows written. */
static inline int64_t treespec_walk(const int64_t *tokens, const int64_t *parents, int64_t width,
                                    treespec_next_token next_token, void *context, int64_t *rows,
                                    int64_t *emitted) {
    int64_t count = 0;
    for (int64_t row = 0; row >= 0 && width > 0; count++) {
        int64_t token = next_token(context, row, count);
        rows[count] = row;
        emitted[count] = token;
        row = token < 0 ? -1 : treespec_find_child(tokens, parents, width, row, token);
    }
    return count;
}

/* Internal. */
static inline int64_t ts_token_in_array(void *target_tokens, int64_t row, int64_t depth) {
    (void)depth;
    return ((const int64_t *)target_tokens)[row];
}

/* treespec_walk, where the target's token after each row is in an array. */
static inline int64_t treespec_accept(const int64_t *tokens, const int64_t *parents, int64_t width,
                                      const int64_t *target_tokens, int64_t *rows,
                                      int64_t *emitted) {
    return treespec_walk(tokens, parents, width, ts_token_in_array,
                         (void *)(uintptr_t)target_tokens, rows, emitted);
}

#endif
