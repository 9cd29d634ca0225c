"""The storage that Tree and Accepted share."""

from libc.stdint cimport INT32_MAX, int64_t

from treespec.capi cimport TREESPEC_ROW_LIMIT
from treespec.core._arrays cimport HOST, UNBATCHED, View, new_array, place_of, requests_in, view_any
from treespec.core._checks cimport Extent, span_of, whole_number

from treespec.core._places import NUMPY, Foreign, device_name


cdef class Block:
    """A few int64 fields of shape [..., width] and one of shape [...], in one allocation.

    Callers can write to the fields, so no code may trust their values as indices.
    """

    cdef int allocate(self, object place, int64_t batch, int64_t width, int planes) except -1:
        words = <object>requests_in(batch) * (planes * width + 1)
        # NumPy holds all host memory, as torch has no buffer for a memoryview to take.
        holder = NUMPY if place.device == HOST else place
        return self.adopt(place, holder.empty((words,), "int64"), batch, width, planes)

    cdef int adopt(
        self, object place, object storage, int64_t batch, int64_t width, int planes
    ) except -1:
        cdef View v
        cdef int64_t requests = requests_in(batch)
        if self.storage is not None:
            raise TypeError(f"a {type(self).__name__} cannot be initialised twice")
        view_any(storage, "storage", &v)
        if v.device == HOST:
            self.planes = storage[:planes * requests * width].reshape(planes, requests, width)
            self.totals = storage[planes * requests * width:]
        self.place, self.device, self.storage = place, v.device, storage
        self.batch, self.requests, self.width = batch, requests, width
        self.data, self.span = <int64_t*>v.data, span_of(&v)
        self.fields = [None] * (planes + 1)
        return 0

    cdef int allocate_like(self, object width, object batch, object like, int planes) except -1:
        return self.allocate(
            NUMPY if like is None else place_like(like),
            UNBATCHED if batch is None else whole_number(batch, "batch", 0, INT32_MAX),
            whole_number(width, "width", 1, TREESPEC_ROW_LIMIT),
            planes,
        )

    cdef int copy_to(self, Block copy, object place) except -1:
        """Copies through the host, and so waits for a device."""
        storage = place.upload(self.place.download(self.storage).copy())
        return copy.adopt(place, storage, self.batch, self.width, len(self.fields) - 1)

    cdef object field(self, int index):
        if self.fields is None:
            raise TypeError(f"this {type(self).__name__} was never initialised")
        if self.fields[index] is not None:
            return self.fields[index]
        shape = () if self.batch == UNBATCHED else (self.batch,)
        start = index * self.requests * self.width
        if index == len(self.fields) - 1:
            view = self.storage[start:].reshape(shape)
        else:
            view = self.storage[start:start + self.requests * self.width]
            view = view.reshape((*shape, self.width))
        view = self.place.export(view)
        if not isinstance(self.place, Foreign):  # whose import may be a copy
            self.fields[index] = view
        return view

    cdef int64_t* grow_scratch(self, int64_t words) except NULL:
        cdef View v
        array = new_array(NUMPY if self.device == HOST else self.place, (words + 1,), "int64", &v)
        # Outgrown scratch stays: a captured graph or another thread may still be using it.
        self.scratches = [*(self.scratches or ()), array]
        self.scratch, self.scratch_words = <int64_t*>v.data, words + 1
        return self.scratch

    cdef int mismatch(self, str name, Extent extent) except -1:
        if self.device != extent.device:
            raise ValueError(
                f"{name} must be on {device_name(extent.device)} like the other arguments, "
                f"got {device_name(self.device)}")
        raise ValueError(
            f"{name} must have shape {field_shape(extent.batch, extent.rows)}, "
            f"got {field_shape(self.batch, self.width)}")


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
    """A NumPy array in the library and on the device of `like`."""
    place = place_like(like)
    return place.export(place.upload(array))
