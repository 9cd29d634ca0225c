from libc.stdint cimport int64_t

from treespec.core._checks cimport Extent, Span, overlap, overlaps_out


cdef class Block:
    cdef object place
    cdef int device
    cdef int64_t batch     # or UNBATCHED
    cdef int64_t requests
    cdef readonly int64_t width
    cdef object storage    # one flat int64 array: the planes, then the totals
    cdef Span span         # the storage's
    cdef Block whole       # for a view, the block that it is part of
    cdef int64_t first     # and its first request there
    cdef int plane_count
    cdef int64_t plane     # the words from one plane to the next
    cdef int64_t* data     # this block's part of the first plane
    cdef int64_t* total_data
    cdef int64_t[:, :, ::1] planes  # [field, request, row]; on the host only
    cdef int64_t[::1] totals        # [request]; on the host only
    cdef bint is_numpy     # and so unknown to autograd
    cdef list fields       # the arrays handed out so far
    cdef dict scratches    # lists, by first request and count; the last of each is in use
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
    check_fits(block, name, extent)
    return 0 if block.is_numpy else block.mark_fields_written()


cdef inline bint holds_any(Block block, Span span) noexcept:
    return overlap(block.span, span) and block.touches(span)


cdef inline int check_outside(Block out, Span argument, str name) except -1:
    return overlaps_out(name) if holds_any(out, argument) else 0


cdef inline int check_unshared(Block out, Block argument, str name) except -1:
    """Blocks share memory only as views of one, and then in every field."""
    return check_outside(out, argument.span_of_field(0), name)


cdef inline int64_t* scratch_of(Block block, int64_t words) except NULL:
    return block.scratch if words < block.scratch_words else block.grow_scratch(words)
