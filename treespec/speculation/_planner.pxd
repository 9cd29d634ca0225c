cimport cython
from libc.stdint cimport int64_t

from treespec.drafters._candidates cimport Candidates
from treespec.drafters._lookup cimport Lookups
from treespec.drafters._source cimport MAX_SOURCES, Source, Step
from treespec.planning._account cimport Baseline
from treespec.speculation._refiner cimport Refiner
from treespec.speculation._sizing cimport Size, Sizing


# A draft, until the step's end, when it is booked.
cdef struct Draft:
    bint is_open
    Baseline baseline
    double tokens, time  # that its tree promised, and takes without the source's own time
    double added         # how many of those tokens are its own
    double spent         # in the units of the cost curve
    double usual         # what that should have been, or 0 if it is not known


@cython.final
cdef class Planner:
    cdef Candidates candidates
    cdef Sizing sizing
    cdef Lookups lookups
    cdef list drafters, known
    cdef Size size
    cdef double plain      # the time of a step without drafts
    cdef double delivered  # the tokens that a request got in the last step
    cdef Draft drafts[MAX_SOURCES]
    cdef const int64_t* roots
    cdef const int64_t* depths

    cdef int plan(self, const int64_t* roots, const int64_t* depths, bint may_draft) except -1
    cdef int consult(self, Source source, double drafting) except -1
    cdef int refine(self, Refiner refiner, double drafting) except -1
    cdef int grow(self, double drafting, bint may_draft) except -1
    cdef int learn(self, Step step) except -1
    cdef bint settle(self, double seconds, agree) except -1
