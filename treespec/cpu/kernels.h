/* The interface of the CPU kernels: a job struct with the arguments of each kernel, and a table of
 * functions for each instruction set.
 *
 * Every kernel computes in float32 and rounds once. It adds the terms of a result in an order that
 * depends only on that result's own row, and never on the other rows or the number of threads. */
#ifndef TREESPEC_CPU_KERNELS_H
#define TREESPEC_CPU_KERNELS_H

#include <stdlib.h>

#include "treespec/detail/types.h"

/* The type of OpenMP's GOMP_parallel. If the pointer is null, the calling thread does all the
 * work. */
typedef void (*ts_parallel)(void (*work)(void *), void *shared, unsigned threads, unsigned flags);

typedef struct {
    ts_parallel parallel;
    int64_t count;
} ts_threads;

/* Memory that grows as it is needed, and can serve call after call. It starts as zeros. */
enum { TS_FOR_TASKS, TS_FOR_INPUTS, TS_FOR_EXPERTS, TS_USES };
typedef struct {
    char *blocks[TS_USES];
    int64_t sizes[TS_USES];
} ts_scratch;

static inline void ts_free_scratch(ts_scratch *scratch) {
    for (int use = 0; use < TS_USES; use++) free(scratch->blocks[use]);
}

/* How a matrix of weights is stored. The first three are [columns][depth]. The next is
 * [depth][columns] in the inputs' dtype, as GPT-2 stores it. The last is made of `ts_block`s. */
enum {
    TS_DENSE_FLOAT16, TS_DENSE_BFLOAT16, TS_DENSE_FLOAT32, TS_DEPTH_FIRST, TS_FOUR_BITS, TS_FORMATS
};

/* A matrix in 4 bits is padded to [columns / TS_PANEL][depth / TS_GROUP] blocks, in which a weight
 * is step * (level - zero). The step and the zero share 16 bits, so a weight takes 4.5 in all. */
enum { TS_PANEL = 16, TS_GROUP = 32 };
typedef struct {
    /* A word has 8 levels: the first four in its bytes' low halves, and the rest in the high. */
    uint32_t levels[TS_GROUP / 8][TS_PANEL];
    /* A code is the step as a float with 5 bits of exponent, from -24 up, and 11 of fraction. Its
     * lowest 6 bits, which barely matter to the step, are also the zero, in quarters. */
    uint16_t codes[TS_PANEL];
} ts_block;

static inline int64_t dense_format(int64_t dtype) { return TS_DENSE_FLOAT16 + dtype - TS_FLOAT16; }

/* A matrix of weights, by which the inputs' `rows` from `first_row` on are multiplied. */
typedef struct {
    const char *weights;
    const char *bias; /* [columns], or null */
    char *outputs;    /* [all of the job's rows][columns] */
    int64_t stride, columns, first_row, rows;
} ts_factor;

/* In every job, an array's last axis is contiguous, and `strides` holds the strides of its other
 * axes. A "line" is one run of elements along the last axis. */
typedef struct {
    ts_array inputs; /* [rows][depth] */
    const ts_factor *factors;
    /* `depth` is the number of input features, and `columns` the number of output features. */
    int64_t count, rows, depth, format;
} ts_product_job;

typedef struct {
    ts_array weights; /* [count][columns][depth] */
    ts_block *blocks;
    int64_t count, columns, depth;
} ts_packing_job;

/* Rows are packed request after request. Row r of a [..][heads][span][dim] array is at index
 * r / span of its first axis, and r % span of its third. */
typedef struct {
    ts_array query;        /* [..][heads][span][key_dim] */
    ts_array keys, values; /* [requests][kv_heads][slots][key_dim or value_dim] */
    ts_array new_keys, new_values; /* laid out as the query; null if already in the cache */
    char *outputs;                 /* [rows][heads][value_dim] */
    const int64_t *starts;         /* [requests + 1]: each request's first row */
    const int64_t *past, *first;   /* [requests]: the root's slot, and the first unpadded slot */
    const int64_t *depths;         /* [requests][width]; read only for trees with a window */
    /* A mask is either boolean (true means visible) or additive (zero means visible). */
    ts_array tree_mask; /* [requests][width][size]; null for chains */
    ts_array key_mask;  /* [requests][slots], or null; it also covers the rows of a chain */
    const float *sinks; /* [heads], or null */
    int64_t requests, rows, span, width, size, heads, kv_heads, slots, key_dim, value_dim, window;
    float scale, softcap;
} ts_attention_job;

enum {
    TS_RMS_NORM, /* by the first operand plus numbers[1], with numbers[0] as the epsilon */
    TS_ROTATE,   /* by the cosines and the sines, which cover the first `rotated` elements */
    TS_ADD,      /* the operand times numbers[0] */
    TS_SCALE,    /* by numbers[0] */
    TS_DIVIDE,   /* by numbers[0] */
    /* Given an operand, an activation is rounded and then multiplied by it. */
    TS_SILU, TS_GELU, TS_GELU_TANH, TS_SIGMOID, TS_TANH
};

/* Applies `function` to each line of `inputs`, [counts[0]][counts[1]][counts[2]][size], and writes
 * contiguous `outputs` of the same shape. The operands are indexed like the inputs. */
typedef struct {
    ts_array inputs, operands[2];
    char *outputs;
    int64_t dtype, function, counts[3], size, rotated;
    float numbers[2];
} ts_rowwise_job;

/* What a step of a pass reads or writes, [rows][heads][size]. It lies `offset` bytes into a
 * register, or else is a weight. A matrix has a "head" for each column, and a "row" for each expert
 * or embedded token. */
typedef struct {
    ts_array array;
    int64_t in_register, offset, heads, size; /* Registers count from 1. */
    int64_t format;                           /* of a matrix */
} ts_operand;

enum {
    TS_EMBED, TS_PRODUCT, TS_ROWWISE, TS_ATTEND, TS_EXPERTS, TS_CONVOLVE, TS_DELTA_RULE,
    TS_SELECT /* The steps after it have only the scored rows. */
};
#define TS_OPERANDS 8

typedef struct {
    int64_t kind, function;
    int64_t index; /* into the pass's `attentions` or `states` */
    /* A row's experts, a convolution's taps, or the products from here on with the same inputs. */
    int64_t count;
    ts_operand result, operands[TS_OPERANDS];
    float numbers[2];
} ts_step;

typedef struct {
    const ts_step *steps;
    char **registers;
    const int64_t *tokens; /* [rows], or null if the embeddings are in their register already */
    const int64_t *scored; /* the rows that get logits */
    const ts_attention_job *attentions; /* each with its cache and its layout */
    const ts_array *states;             /* of the recurrent steps, in float32 */
    const int64_t *starts, *parents;    /* [requests + 1] and [requests][width] */
    /* [requests], or null. With it, only the recurrent states advance, to these rows of the last
     * pass. A state with -1 stays. */
    const int64_t *last_rows;
    int64_t count, rows, scored_count, requests, width;
    double multiplications;
} ts_pass;

/* Each function returns false if it ran out of memory. */
typedef struct {
    const char *name;
    bool (*multiply)(const ts_product_job *, ts_threads);
    bool (*pack)(const ts_packing_job *, ts_threads);
    bool (*attend)(const ts_attention_job *, ts_threads);
    bool (*map_rows)(const ts_rowwise_job *, ts_threads);
    bool (*run_pass)(const ts_pass *, ts_threads, ts_scratch *);
} ts_kernels;

#ifdef __x86_64__
extern const ts_kernels ts_avx2, ts_avx512, ts_avx512_vnni, ts_avx512_bf16;

/* Returns the kernels for the `index`-th instruction set that this CPU supports, slowest first, or
 * null past the last. */
static inline const ts_kernels *ts_supported_kernels(int index) {
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq");
    const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
    if (index == 0 && avx2) return &ts_avx2;
    if (index == 1 && avx512) return &ts_avx512;
    if (index == 2 && vnni) return &ts_avx512_vnni;
    if (index == 3 && vnni && __builtin_cpu_supports("avx512bf16")) return &ts_avx512_bf16;
    return 0;
}
#else
static inline const ts_kernels *ts_supported_kernels(int index) { return 0; }
#endif
#endif
