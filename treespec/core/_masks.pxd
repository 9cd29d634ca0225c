from treespec.core._jobs cimport ts_array
from treespec.core._tree cimport Tree


cdef int write_bit_mask(Tree tree, ts_array out, bint with_torch) except -1
