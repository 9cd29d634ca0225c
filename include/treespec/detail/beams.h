/* Merging beams on the host, for the Python API and the C API alike.
 *
 * The loops take the job by value, so that the compiler knows that no store changes it. */
#ifndef TREESPEC_BEAMS_H
#define TREESPEC_BEAMS_H

#include "jobs.h"

/* Where a beam branches off the earlier beams: it shares its first `depth` tokens with `source`. */
typedef struct {
    uint32_t token; /* the beam's first token after the shared prefix */
    int32_t source, depth, length;
} ts_fork;

/* A trie with one fork for each beam. A node's first child is the next token of the same beam, so
 * it needs no lookup. Every other child is a fork, and the hash table maps that fork's (source,
 * depth, token) to its beam. */
typedef struct {
    ts_fork *forks;
    int32_t *table; /* 1 << bits entries: a beam's index plus 1, or 0 if empty */
    int bits;
} ts_trie;

/* A fork takes 4 words, and the table has fewer than 8 entries for each beam, or else 4 in all. */
#define TS_TRIE_WORDS(beam_count) (12 * (beam_count) + 4)

TS_INLINE ts_trie ts_trie_in(int32_t *scratch, int64_t beam_count) {
    ts_trie trie = {(ts_fork *)(void *)scratch, scratch + 4 * beam_count, 2};
    while (1ll << trie.bits < 4 * beam_count) trie.bits++;
    return trie;
}

TS_INLINE int64_t ts_beam_length(const ts_beams_job *job, int64_t request, int64_t beam) {
    if (!job->lengths.data) return job->beam_length;
    return ts_max(0, ts_min(job->beam_length, ts_get(&job->lengths, request, beam, 0)));
}

/* Whether every token is in range. If not, `fault` gets the first bad [request, beam, depth]. */
static inline bool ts_beam_tokens_valid(ts_beams_job job, int64_t requests, int64_t *fault) {
    ts_array flat = job.beams;
    if (flat.dtype == TS_INT64 && flat.strides[2] == 8 && flat.strides[1] == 8 * job.beam_length) {
        /* With constants for the type and the stride, this loop is vectorised. */
        int64_t bits = 0;
        flat.dtype = TS_INT64;
        flat.strides[2] = 8;
        for (int64_t request = 0; request < requests; request++)
            for (int64_t at = 0; at < job.beam_count * job.beam_length; at++)
                bits |= ts_get(&flat, request, 0, at);
        if (ts_in_range(bits, TS_MAX_TOKEN + 1)) return true;
    }
    for (int64_t request = 0; request < requests; request++) {
        for (int64_t beam = 0; beam < job.beam_count; beam++) {
            int64_t length = ts_beam_length(&job, request, beam);
            for (int64_t depth = 0; depth < length; depth++) {
                if (ts_in_range(ts_get(&job.beams, request, beam, depth), TS_MAX_TOKEN + 1))
                    continue;
                fault[0] = request, fault[1] = beam, fault[2] = depth;
                return false;
            }
        }
    }
    return true;
}

/* The table's entry for a fork, or the empty entry where that fork belongs. */
TS_INLINE int32_t *ts_look_up_fork(ts_trie trie, int64_t source, int64_t depth, uint32_t token) {
    uint64_t key = (uint64_t)(source << 16 | depth) << 32 | token;
    uint64_t at = key * 0x9E3779B97F4A7C15ull >> (64 - trie.bits);
    for (; trie.table[at]; at = (at + 1) & ((1ull << trie.bits) - 1)) {
        const ts_fork *fork = &trie.forks[trie.table[at] - 1];
        if (fork->token == token && fork->source == source && fork->depth == depth) break;
    }
    return &trie.table[at];
}

/* Fills trie.forks, and returns the number of rows in the whole tree. */
static inline int64_t ts_find_forks(ts_beams_job job, int64_t request, ts_trie trie) {
    int64_t rows = 1;
    uint32_t token = 0;
    memset(trie.table, 0, sizeof(int32_t) << trie.bits);
    for (int64_t beam = 0; beam < job.beam_count; beam++) {
        int64_t length = ts_beam_length(&job, request, beam), source = 0, depth = 0;
        for (; depth < length; depth++) {
            token = (uint32_t)ts_get(&job.beams, request, beam, depth);
            if (beam == 0) break;
            if (depth < trie.forks[source].length &&
                token == ts_get(&job.beams, request, source, depth))
                continue;
            int32_t *entry = ts_look_up_fork(trie, source, depth, token);
            if (*entry == 0) {
                *entry = (int32_t)beam + 1;
                break;
            }
            source = *entry - 1;
        }
        ts_fork fork = {token, (int32_t)source, (int32_t)depth, (int32_t)length};
        trie.forks[beam] = fork;
        rows += length - depth;
    }
    return rows;
}

static inline void ts_write_prefix_tree(ts_beams_job job, int64_t request, ts_trie trie) {
    job.out.dtype = TS_INT64;
    for (int64_t beam = 0; beam < job.beam_count; beam++) {
        ts_fork fork = trie.forks[beam];
        for (int64_t depth = 0; depth < job.beam_length; depth++)
            ts_set_int64(&job.out, request, beam, depth,
                         depth < fork.depth ? ts_get(&job.out, request, fork.source, depth) : beam);
    }
}

static inline void ts_write_packed_tree(ts_beams_job job, int64_t request, ts_trie trie) {
    const int64_t first = request * job.tree.width;
    int64_t *tokens = job.tree.tokens + first, *parents = job.tree.parents + first;
    int64_t *depths = job.tree.depths + first;
    int64_t size = 1;
    job.out.dtype = TS_INT64;
    job.tree.tokens[first] = ts_integer(&job.root, request);
    for (int64_t beam = 0; beam < job.beam_count; beam++) {
        ts_fork fork = trie.forks[beam];
        int64_t row = 0;
        for (int64_t depth = 0; depth < job.beam_length; depth++) {
            if (depth < fork.depth) {
                row = ts_get(&job.out, request, fork.source, depth);
            } else if (depth < fork.length && size < job.tree.width) {
                tokens[size] = ts_get(&job.beams, request, beam, depth);
                parents[size] = row;
                depths[size] = depth + 1;
                row = size++;
            } else {
                row = 0;
            }
            ts_set_int64(&job.out, request, beam, depth, row);
        }
    }
    ts_pad_tree(job.tree, request, size);
}

#endif
