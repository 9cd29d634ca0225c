# A softmax for guesses, which need only three digits. The compiler vectorises its exponential.

from libc.stdint cimport int32_t
from libc.string cimport memcpy


cdef inline float rough_exp(float x) noexcept nogil:
    cdef float scale, power = max(<float>-30, min(x, <float>30)) * <float>1.44269504 + 127
    cdef int32_t bits = <int32_t>power
    cdef float part = power - bits
    bits <<= 23
    memcpy(&scale, &bits, sizeof(scale))
    return scale * (1 + part * (<float>0.6951 + part * (<float>0.2276 + part * <float>0.0771)))


cdef inline void softmax(float* scores, int count) noexcept nogil:
    """Scores count as at most 30 from 0. `scores` must have room for a multiple of 4."""
    cdef float total = 0
    cdef int at, lane
    for at in range(count, (count + 3) // 4 * 4):
        scores[at] = 0
    for at in range(0, count, 4):
        for lane in range(4):
            scores[at + lane] = rough_exp(scores[at + lane])
    for at in range(count):
        total += scores[at]
    total = 1 / total
    for at in range(count):
        scores[at] *= total
