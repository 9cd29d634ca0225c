"""Matrices in 4 bits, which a `Program` takes in place of weights. ``kernels.h`` has the layout."""

from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy, memset

from treespec.core._arrays cimport View, shape_of
from treespec.cpu._kernels cimport (
    TS_FOUR_BITS,
    TS_GROUP,
    TS_PANEL,
    as_array,
    check_memory,
    describe,
    has_unit_stride,
    is_float,
    kernels,
    prefetch,
    torch_threads,
    ts_block,
    ts_packing_job,
)


cdef enum:
    SAMPLE_WORDS = 8  # from one place in each matrix, since a place costs a miss of every cache


cdef int64_t column_bytes(int64_t depth) noexcept:
    return (depth + TS_GROUP - 1) // TS_GROUP * (sizeof(ts_block) // TS_PANEL)


cdef int64_t matrix_bytes(int64_t columns, int64_t depth) noexcept:
    return (columns + TS_PANEL - 1) // TS_PANEL * TS_PANEL * column_bytes(depth)


cdef bint describe_matrices(object weight, View* v) except -1:
    return describe(weight, v) and is_float(v) and has_unit_stride(v) and 2 <= v.ndim <= 3


def packed_size(shape):
    """The bytes that a weight of ``[columns, depth]`` or ``[experts, columns, depth]`` takes."""
    *experts, columns, depth = shape
    return (experts[0] if experts else 1) * matrix_bytes(columns, depth)


cdef class FourBits:
    """Packs `weight` into `memory`, an array of `packed_size` bytes. It keeps only the memory."""

    def __cinit__(self, weight, unsigned char[::1] memory not None):
        cdef View v
        cdef ts_packing_job job
        cdef bint has_memory
        if not describe_matrices(weight, &v):
            raise ValueError("the weight must be a plain float matrix on the CPU")
        self.shape, self.memory = shape_of(&v), memory
        if len(memory) != packed_size(self.shape) or <size_t>&memory[0] % 4:
            raise ValueError("the memory must be aligned, and have the weight's packed size")
        job.weights, job.blocks = as_array(&v, 2), <ts_block*>&memory[0]
        job.count = v.shape[0] if v.ndim == 3 else 1
        job.columns, job.depth = v.shape[v.ndim - 2], v.shape[v.ndim - 1]
        threads = torch_threads()
        with nogil:
            has_memory = kernels.pack(&job, threads)
        check_memory(has_memory)
        self.held.array.data, self.held.format = <char*>job.blocks, TS_FOUR_BITS
        self.held.heads, self.held.size = job.columns, job.depth
        self.held.array.strides[0] = matrix_bytes(job.columns, job.depth)
        self.held.array.strides[1] = column_bytes(job.depth)


def sample(list weights):
    """A hash of the matrices' version counters, and of a few of the numbers in each.

    The counters miss fused optimizers and edits through `.data`, which the numbers show.
    """
    cdef View v
    cdef uint64_t found = 0, word
    cdef uint64_t[SAMPLE_WORDS] words
    cdef int64_t axis, size, line
    cdef const char* place
    cdef bint may_lack_counter = False
    for weight in weights:
        if not describe_matrices(weight, &v):
            found = mixed(found, 1)
            continue
        line = v.shape[v.ndim - 1] * v.itemsize
        size = min(line, <int64_t>sizeof(words))
        place = v.data + (line - size) // 2
        for axis in range(v.ndim - 1):
            place += v.shape[axis] // 3 * v.strides[axis]
        prefetch(place)
        try:  # Asking each weight first would take as long as the rest.
            if not (may_lack_counter and weight.is_inference()):
                found = mixed(found, weight._version)
        except RuntimeError:
            may_lack_counter = True
        memset(words, 0, sizeof(words))
        memcpy(words, place, size)
        for word in words:
            found = mixed(found, word)
    return found


cdef inline uint64_t mixed(uint64_t found, uint64_t word) noexcept:
    # The rotation keeps changes to the words' top bits, such as signs, from cancelling.
    return ((found << 23 | found >> 41) ^ word) * 0x9E3779B97F4A7C15ULL
