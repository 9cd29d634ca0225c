cimport cython
from libc.stdint cimport uint8_t, uint16_t, uint32_t

from treespec.drafters._context cimport Context
from treespec.drafters._table cimport Table


cdef enum:
    MAX_CANDIDATES = 44
    TRAITS = 8
    HASHED = 256


cdef struct Candidate:
    uint32_t token
    int order  # the order of the longest matching suffix that the token has followed, or 0
    float chance
    uint16_t traits[TRAITS]  # its features, as indices into `Predictor.weights`


# The predicted distribution of the next token.
cdef struct Forecast:
    Candidate candidates[MAX_CANDIDATES]
    Candidate other  # stands for all the tokens that are not candidates
    int size
    uint8_t places[HASHED]  # a hash table of the candidates: each one's index plus 1, or 0


@cython.final
cdef class Predictor:
    cdef readonly Table table
    cdef public Table primed  # a read-only table that was built beforehand, or None
    cdef readonly float[::1] weights
    cdef public float learning_rate
    cdef bint lookup, recycling

    cdef void predict(self, const Context* context, uint32_t request, Forecast* out) noexcept
    cdef bint learn(self, const Context* context, uint32_t request, uint32_t token) noexcept


cdef inline bint is_copied(const Candidate* candidate) noexcept:
    """Whether lookup found the candidate after a match of two or more tokens."""
    return candidate.order >= 2
