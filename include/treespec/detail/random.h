/* Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011), and how draws are keyed.
 * accept_sampled counts by the position of the drawn token. Rejection sampling also draws for rows
 * deeper than the one where it stops, and the next step must not reuse those numbers. So it counts
 * by the position of the root, the row and the purpose.
 * The text for a seed depends on every line here, so none may change. */
#ifndef TREESPEC_RANDOM_H
#define TREESPEC_RANDOM_H

#include "types.h"

/* Replaces the counter, in place, with the 128 random bits for that counter and key. */
TS_INLINE void ts_philox(uint32_t counter[4], uint32_t key0, uint32_t key1) {
    for (int round = 0; round < 10; round++) {
        uint64_t first = (uint64_t)0xD2511F53u * counter[0];
        uint64_t second = (uint64_t)0xCD9E8D57u * counter[2];
        counter[0] = (uint32_t)(second >> 32) ^ counter[1] ^ key0;
        counter[1] = (uint32_t)second;
        counter[2] = (uint32_t)(first >> 32) ^ counter[3] ^ key1;
        counter[3] = (uint32_t)first;
        key0 += 0x9E3779B9u;
        key1 += 0xBB67AE85u;
    }
}

enum { TS_DRAW_TOKEN, TS_DRAW_ACCEPT, TS_DRAW_BONUS };

TS_INLINE uint64_t ts_random(uint64_t seed, uint64_t position, int64_t row, uint32_t purpose) {
    uint32_t block[4] = {(uint32_t)position, (uint32_t)(position >> 32), (uint32_t)row, purpose};
    ts_philox(block, (uint32_t)seed, (uint32_t)(seed >> 32));
    return (uint64_t)block[1] << 32 | block[0];
}

/* Maps 64 random bits to a double in [0, 1). */
TS_INLINE double ts_uniform(uint64_t random) { return (double)(int64_t)(random >> 11) * 0x1p-53; }

/* Maps 64 random bits to an integer in [0, total), for a positive total. */
TS_INLINE uint64_t ts_random_below(uint64_t random, uint64_t total) {
#ifdef __CUDACC__
    return __umul64hi(random, total);
#else
    return (uint64_t)((unsigned __int128)random * total >> 64);
#endif
}

#endif
