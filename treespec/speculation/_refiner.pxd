from libc.stdint cimport int64_t, uint32_t

from treespec.core._jobs cimport ts_line
from treespec.drafters._candidates cimport Candidates
from treespec.drafters._source cimport Source
from treespec.speculation._buffers cimport Buffers
from treespec.speculation._choosing cimport Choosing
from treespec.speculation._sizing cimport Sizing


cdef enum:
    MAX_ROWS = 48  # that it runs for a request in one step
    GUESSES = 4    # after each


cdef struct Row:
    int64_t token, parent, depth
    int count
    uint32_t tokens[GUESSES]
    float chances[GUESSES]


cdef class Refiner(Source):
    cdef public bint is_forced
    cdef Row* rows  # [slot, MAX_ROWS]
    cdef int64_t batch, size  # Each running request has `size` rows.
    cdef Buffers buffers
    cdef Choosing choosing
    cdef const int64_t* positions

    cdef bint refine(self, Candidates candidates, Sizing sizing, double least_gain) except -1
    cdef int64_t pick(
        self, Candidates candidates, int64_t slot, int64_t most, double* gain) except -1
    cdef int read_logits(self, logits, Sizing sizing, int64_t new) except -1
    cdef int score(self, int64_t slot, Row* row, const ts_line* logits) except -1
