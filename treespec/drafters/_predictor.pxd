cimport cython
from libc.stdint cimport uint16_t, uint32_t

from treespec.drafters._context cimport Context
from treespec.drafters._table cimport Table


cdef enum:
    MAX_CANDIDATES = 44
    TRAITS = 8


cdef struct Candidate:
    uint32_t token
    int order  # of the longest suffix that it has followed; 0 for none
    float chance
    uint16_t traits[TRAITS]  # indices of weights


cdef struct Forecast:
    Candidate candidates[MAX_CANDIDATES]
    Candidate other  # any token that is not among them
    int size


@cython.final
cdef class Predictor:
    cdef readonly Table table
    cdef public Table primed  # None, or what was learned beforehand. It is only ever read.
    cdef readonly float[::1] weights
    cdef public float learning_rate
    cdef bint lookup, recycling

    cdef void predict(self, const Context* context, uint32_t request, Forecast* out) noexcept
    cdef bint learn(self, const Context* context, uint32_t request, uint32_t token) noexcept


cdef inline bint is_copied(const Candidate* candidate) noexcept:
    return candidate.order >= 2
