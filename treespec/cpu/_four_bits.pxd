from treespec.cpu._kernels cimport ts_operand


cdef class FourBits:
    cdef ts_operand held
    cdef object memory
    cdef readonly tuple shape
