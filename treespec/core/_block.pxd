from libc.stdint cimport int64_t

from treespec.core._checks cimport Extent, Span, overlap, overlaps_out


cdef class Block:
    cdef object place      # a Place: the array library and the device
    cdef int device
    cdef int64_t batch     # or UNBATCHED
    cdef int64_t requests
    cdef readonly int64_t width
    cdef object storage    # one flat int64 array: the planes, then the totals
    cdef Span span         # the address range of the whole storage
    cdef Block base        # for a view, the block that owns the storage; otherwise None
    cdef int64_t first     # for a view, the index in `base` of its first request
    cdef int plane_count
    cdef int64_t plane     # the distance from one plane to the next, in int64 words
    cdef int64_t* data     # this block's part of the first plane
    cdef int64_t* total_data
    # These two are valid only while the block lives: index them, and never pass them to Python.
    cdef int64_t[:, :, ::1] planes  # [field, request, row]; on the host only
    cdef int64_t[::1] totals        # [request]; on the host only
    cdef bint is_numpy     # if so, autograd need not be told of writes
    cdef list fields       # each field's array, cached once a caller has asked for it
    cdef dict scratches    # (first, requests) -> that view's scratch arrays; the last is current
    cdef int64_t* scratch
    cdef int64_t scratch_words

    cdef int allocate(self, object place, int64_t batch, int64_t width, int planes) except -1
    cdef int adopt(
        self, object place, object storage, int64_t batch, int64_t width, int planes) except -1
    cdef int allocate_like(self, object width, object batch, object like, int planes) except -1
    cdef Block view(self, Block view, object index)
    cdef Block owner(self)
    cdef int copy_to(self, Block copy, object place) except -1
    cdef object field(self, int index)
    cdef int mark_fields_written(self) except -1
    cdef Span span_of_field(self, int index) noexcept
    cdef bint touches(self, Span span) noexcept
    cdef int64_t* grow_scratch(self, int64_t words) except NULL
    cdef int mismatch(self, str name, Extent extent) except -1


cdef object place_like(object like)


cdef inline int check_fits(Block block, str name, Extent extent) except -1:
    if block.device != extent.device or block.batch != extent.batch or block.width != extent.rows:
        block.mismatch(name, extent)
    return 0


cdef inline int take_as_out(Block block, str name, Extent extent) except -1:
    """Checks the block's shape and device, and tells autograd that its fields will be written."""
    check_fits(block, name, extent)
    return 0 if block.is_numpy else block.mark_fields_written()


cdef inline bint overlaps_block(Block block, Span span) noexcept:
    """Whether `span` overlaps any of the block's fields."""
    return overlap(block.span, span) and block.touches(span)


cdef inline int check_outside(Block out, Span argument, str name) except -1:
    return overlaps_out(name) if overlaps_block(out, argument) else 0


cdef inline int check_unshared(Block out, Block argument, str name) except -1:
    """Raises if two blocks share memory.

    Testing one field is enough: only views of the same base can overlap, and then in every field.
    """
    return check_outside(out, argument.span_of_field(0), name)


cdef inline int64_t* scratch_of(Block block, int64_t words) except NULL:
    return block.scratch if words < block.scratch_words else block.grow_scratch(words)
