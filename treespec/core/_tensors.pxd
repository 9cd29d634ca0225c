from treespec.core._arrays cimport View


cdef bint is_torch(object array) except -1
cdef object view_tensor(object tensor, str name, bint as_stored, View* v)
cdef int mark_written(object array) except -1
cdef void* torch_stream(int device) except? NULL
