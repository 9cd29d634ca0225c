"""The storage that Tree and Accepted share."""

cimport numpy as cnp
from libc.stdint cimport INT32_MAX, INT64_MAX, int64_t, uintptr_t

from treespec.capi cimport TREESPEC_ROW_LIMIT
from treespec.core._arrays cimport HOST, UNBATCHED, View, new_array, place_of, requests_in, view_any
from treespec.core._checks cimport Extent, Span, overlap, span_of, whole_number
from treespec.core._tensors cimport mark_written

import numpy as np

from treespec.core._places import NUMPY, Foreign, device_name

cnp.import_array()

# Acquiring a memoryview takes longer than a whole step. So every block starts from a copy of these
# two, and points it at its own storage, which it keeps alive itself. Such a memoryview must not
# outlive its block, or be handed to Python.
cdef int64_t[:, :, ::1] ANY_PLANES = np.empty((0, 0, 0), np.int64)
cdef int64_t[::1] ANY_TOTALS = np.empty(0, np.int64)
cdef int64_t MAX_WORDS = INT64_MAX // 8


cdef class Block:
    """A few int64 fields of shape [..., width] and one of shape [...], in one allocation.

    The [..., width] fields are called planes. The [...] field, a Tree's sizes or an Accepted's
    counts, is called the totals. A view is a range of another block's requests, in the same memory.
    Callers can write to the fields, so no code may trust their values as indices.
    """

    cdef int allocate(self, object place, int64_t batch, int64_t width, int planes) except -1:
        cdef cnp.npy_intp words
        if requests_in(batch) > MAX_WORDS // (planes * width + 1):
            raise ValueError(f"a batch of {batch} with {width} rows each is too big for any memory")
        words = requests_in(batch) * (planes * width + 1)
        # Host storage is always a NumPy array, which is far quicker to make than a tensor.
        if place is NUMPY or place.device == HOST:
            storage = cnp.PyArray_SimpleNew(1, &words, cnp.NPY_INT64)
        else:
            storage = place.empty((words,), "int64")
        return self.adopt(place, storage, batch, width, planes)

    cdef int adopt(
        self, object place, object storage, int64_t batch, int64_t width, int planes
    ) except -1:
        cdef View v
        cdef int64_t requests = requests_in(batch)
        if self.storage is not None:
            raise TypeError(f"a {type(self).__name__} cannot be initialised twice")
        view_any(storage, "storage", &v)
        self.place, self.device, self.storage = place, v.device, storage
        self.batch, self.requests, self.width = batch, requests, width
        self.data, self.span, self.plane = <int64_t*>v.data, span_of(&v), requests * width
        self.plane_count, self.total_data = planes, self.data + planes * self.plane
        self.fields, self.is_numpy = [None] * (planes + 1), place is NUMPY
        point_memoryviews(self)
        return 0

    cdef int allocate_like(self, object width, object batch, object like, int planes) except -1:
        return self.allocate(
            NUMPY if like is None else place_like(like),
            UNBATCHED if batch is None else whole_number(batch, "batch", 0, INT32_MAX),
            whole_number(width, "width", 1, TREESPEC_ROW_LIMIT),
            planes,
        )

    cdef Block view(self, Block view, object index):
        """Makes `view` one request of this batch, or a slice of them."""
        cdef int64_t start, stop
        if self.batch == UNBATCHED:
            raise TypeError(
                f"only a batch can be indexed, and this {type(self).__name__} has no batch axis")
        if isinstance(index, slice):
            start, stop, step = index.indices(self.requests)
            if step != 1:
                raise ValueError(f"a slice of a batch must have step 1, got {step}")
            view.batch = view.requests = max(0, stop - start)
        else:
            start = whole_number(index, "index", -INT32_MAX, INT32_MAX)
            if not -self.requests <= start < self.requests:
                raise IndexError(f"index must be within the batch of {self.requests}, got {start}")
            start, view.batch, view.requests = start + self.requests * (start < 0), UNBATCHED, 1
        view.base, view.first = self.owner(), self.first + start
        view.place, view.device, view.storage = self.place, self.device, self.storage
        view.plane, view.plane_count, view.span = self.plane, self.plane_count, self.span
        view.data, view.total_data = self.data + start * self.width, self.total_data + start
        view.width, view.is_numpy = self.width, self.is_numpy
        view.fields = [None] * len(self.fields)
        point_memoryviews(view)
        return view

    cdef Block owner(self):
        return self if self.base is None else self.base

    cdef int copy_to(self, Block copy, object place) except -1:
        """Makes `copy` a copy in `place`. The data goes via the host, so a device synchronises."""
        words = self.place.download(self.storage)
        if self.base is None:
            words = words.copy()
        else:
            requests = slice(self.first, self.first + self.requests)
            planes, totals = np.split(words, [self.plane_count * self.plane])
            planes = planes.reshape(self.plane_count, self.base.requests, self.width)
            words = np.append(planes[:, requests], totals[requests])
        return copy.adopt(place, place.upload(words), self.batch, self.width, self.plane_count)

    cdef object field(self, int index):
        if self.fields is None:
            raise TypeError(f"this {type(self).__name__} was never initialised")
        view = self.fields[index]
        # When a host tensor is sent to another process, torch moves it into shared memory. So a
        # cached tensor is reused only if it still points into this block's storage.
        if view is not None and (
            self.is_numpy or self.device != HOST
            or view.data_ptr() == <uintptr_t>self.span_of_field(index).start
        ):
            return view
        shape = () if self.batch == UNBATCHED else (self.batch,)
        shape += (self.width,) * (index < self.plane_count)
        # Another library may take its arrays for immutable, and read them later. So it gets a copy,
        # which the next refill cannot change.
        is_copy = isinstance(self.place, Foreign)
        if self.base is None or is_copy:
            length = self.width if index < self.plane_count else 1
            start = index * self.plane + self.first * length
            view = self.storage[start:start + self.requests * length].reshape(shape)
            view = self.place.export(view.copy() if is_copy else view)
        else:  # Slice the base's field, so that both share one autograd version counter.
            view = self.base.field(index)[self.first:self.first + self.requests].reshape(shape)
        if not is_copy:
            self.fields[index] = view
        return view

    cdef int mark_fields_written(self) except -1:
        for field in self.fields if self.base is None else self.base.fields:
            if field is not None:
                mark_written(field)
        return 0

    cdef Span span_of_field(self, int index) noexcept:
        if index == self.plane_count:
            return Span(<char*>self.total_data, <char*>(self.total_data + self.requests))
        cdef int64_t* start = self.data + index * self.plane
        return Span(<char*>start, <char*>(start + self.requests * self.width))

    cdef bint touches(self, Span span) noexcept:
        cdef int index
        for index in range(self.plane_count + 1):
            if overlap(self.span_of_field(index), span):
                return True
        return False

    cdef int64_t* grow_scratch(self, int64_t words) except NULL:
        cdef View v
        cdef Block owner = self.owner()
        if owner.scratches is None:
            owner.scratches = {}
        # The owner keeps every scratch array, even after its view is gone or a larger array
        # replaces it, because a CUDA graph or another thread may still use it.
        arrays = owner.scratches.setdefault((self.first, self.requests), [])
        if arrays:
            view_any(arrays[len(arrays) - 1], "scratch", &v)
        if not arrays or v.shape[0] <= words:
            holder = NUMPY if self.device == HOST else self.place
            arrays.append(new_array(holder, (words + 1,), "int64", &v))
        self.scratch, self.scratch_words = <int64_t*>v.data, v.shape[0]
        return self.scratch

    cdef int mismatch(self, str name, Extent extent) except -1:
        if self.device != extent.device:
            raise ValueError(
                f"{name} must be on {device_name(extent.device)} like the other arguments, "
                f"got {device_name(self.device)}")
        raise ValueError(
            f"{name} must have shape {field_shape(extent.batch, extent.rows)}, "
            f"got {field_shape(self.batch, self.width)}")


cdef void point_memoryviews(Block block) noexcept:
    if block.device != HOST:
        return
    block.planes, block.totals = ANY_PLANES, ANY_TOTALS
    block.planes._data, block.totals._data = <char*>block.data, <char*>block.total_data
    block.planes.shape[0], block.planes.strides[0] = block.plane_count, 8 * block.plane
    block.planes.shape[1], block.planes.strides[1] = block.requests, 8 * block.width
    block.planes.shape[2], block.planes.strides[2] = block.width, 8
    block.totals.shape[0], block.totals.strides[0] = block.requests, 8


cdef tuple field_shape(int64_t batch, int64_t width):
    if batch == UNBATCHED:
        return (width,)
    return (batch, width)


cdef object place_like(object like):
    cdef View v
    if isinstance(like, Block) and (<Block>like).place is not None:
        return (<Block>like).place
    view_any(like, "like", &v)
    return place_of(like, &v)


def copy_like(array, like):
    """Converts a NumPy array to the library and the device of `like`."""
    place = place_like(like)
    return place.export(place.upload(array))


def packed(Block block not None):
    """Returns a block's storage: all of its fields, in order, as one flat array. Not for views."""
    return block.place.export(block.storage)
