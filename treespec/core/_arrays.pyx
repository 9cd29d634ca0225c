"""Argument conversion: whatever a caller passes becomes a pointer, a shape and strides.

Acquiring a typed memoryview costs more than a step's work, so per-step arguments come through
here: NumPy by its C API, torch through `_tensors`, and the rest by slower protocols.
"""

cimport numpy as cnp
from cpython.buffer cimport PyObject_CheckBuffer
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from libc.stdint cimport int64_t, uintptr_t

from treespec.core._dlpack cimport (
    DL_COPIED,
    DL_CPU,
    DL_CUDA,
    DL_CUDA_HOST,
    DL_CUDA_MANAGED,
    DL_READ_ONLY,
    dl_tensor,
    dl_versioned,
    read_layout,
)
from treespec.core._jobs cimport TS_FLOAT16, TS_FLOAT64, TS_MAX_DIMS, TS_OTHER, TS_UINT64
from treespec.core._tensors cimport is_torch, view_tensor

import numpy as np

from treespec.core._places import DTYPES, NUMPY, dtype_name, is_cupy, is_immutable, place_for
from treespec.cuda._launcher import import_cupy

cnp.import_array()


cdef enum:
    LONGEST_RANGE = 1 << 22  # Unlike a list, a range may be far too long to write out.

cdef tuple NAMES = DTYPES
cdef dict codes = {}  # by the dtype objects that callers have used
cdef signed char NUMPY_CODES[32]  # by NumPy's type number
# What an empty array points at, since a null pointer means an argument that was left out.
cdef int64_t NOTHING[2]
cdef object torch_host = None


cdef str name_of(int dtype):
    return NAMES[dtype]


cdef int dtype_code(object dtype) except -1:
    try:
        return codes[dtype]
    except KeyError:
        name = dtype_name(dtype)
    except TypeError:
        return TS_OTHER
    if name not in NAMES:
        return TS_OTHER
    return codes.setdefault(dtype, NAMES.index(name))


cdef object dtype_of(object owner, const View* v):
    if isinstance(owner, np.ndarray) or is_torch(owner) or is_cupy(owner):
        return owner.dtype
    return NAMES[v.dtype]


cdef tuple shape_of(const View* v):
    return tuple([v.shape[axis] for axis in range(v.ndim)])


cdef int too_many_axes(str name, int ndim) except -1:
    raise ValueError(f"{name} may have at most {TS_MAX_DIMS} axes, got {ndim}")


cdef inline object view_numpy(cnp.ndarray array, str name, View* v):
    cdef int axis, type_number = cnp.PyArray_TYPE(array)
    v.ndim = cnp.PyArray_NDIM(array)
    if v.ndim > TS_MAX_DIMS:
        too_many_axes(name, v.ndim)
    for axis in range(v.ndim):
        v.shape[axis] = cnp.PyArray_DIM(array, axis)
        v.strides[axis] = cnp.PyArray_STRIDE(array, axis)
    v.data = cnp.PyArray_BYTES(array)
    v.itemsize = cnp.PyArray_ITEMSIZE(array)
    v.device = HOST
    v.writable = cnp.PyArray_ISWRITEABLE(array)
    v.dtype = NUMPY_CODES[type_number] if type_number < 32 else dtype_code(array.dtype)
    if not cnp.PyArray_ISNOTSWAPPED(array):
        v.dtype = TS_OTHER
    if v.dtype == TS_OTHER and (<object>array).dtype.hasobject:
        raise TypeError(f"{name} must hold numbers, got dtype {array.dtype}")
    return array


cdef int dlpack_device(int device_type, int device_id, str name) except -2:
    if device_type == DL_CPU or device_type == DL_CUDA_HOST:
        return HOST
    if device_type == DL_CUDA or device_type == DL_CUDA_MANAGED:
        return device_id
    raise TypeError(f"{name} must be on the CPU or on CUDA, got DLPack device type {device_type}")


cdef int view_dlpack(const dl_tensor* tensor, str name, View* v) except -1:
    v.device = dlpack_device(tensor.device_type, tensor.device_id, name)
    if tensor.ndim > TS_MAX_DIMS:
        too_many_axes(name, tensor.ndim)
    if tensor.bits * tensor.lanes % 8:
        raise TypeError(f"{name} must have elements of whole bytes, got {tensor.bits} bits")
    if read_layout(tensor, v) and tensor.data == NULL:
        raise TypeError(f"{name} must have memory behind it")
    return 0


cdef object view_capsule(object capsule, str name, View* v):
    """Leaves the capsule unconsumed, so that its own destructor releases the array."""
    cdef const dl_versioned* versioned
    if PyCapsule_IsValid(capsule, "dltensor"):
        view_dlpack(<const dl_tensor*>PyCapsule_GetPointer(capsule, "dltensor"), name, v)
        return capsule
    if not PyCapsule_IsValid(capsule, "dltensor_versioned"):
        raise TypeError(f"{name}.__dlpack__() must give a DLPack capsule, got {capsule!r}")
    versioned = <const dl_versioned*>PyCapsule_GetPointer(capsule, "dltensor_versioned")
    if versioned.major != 1:
        raise TypeError(f"{name} must use DLPack 1, got version {versioned.major}")
    view_dlpack(&versioned.tensor, name, v)
    v.writable = not versioned.flags & (DL_READ_ONLY | DL_COPIED)
    return capsule


cdef object view_exporter(object array, str name, View* v):
    device_type, device_id = array.__dlpack_device__()
    device = dlpack_device(device_type, device_id, name)
    # DLPack calls the default stream 1.
    options = {} if device == HOST else {"stream": place_for(array, device).stream() or 1}
    try:
        capsule = array.__dlpack__(max_version=(1, 0), **options)
    except TypeError:
        capsule = array.__dlpack__(**options)
    view_capsule(capsule, name, v)
    if is_immutable(array):
        v.writable = False
    return capsule


cdef object view_cupy(object array, str name, View* v):
    shape, strides = array.shape, array.strides
    v.ndim = len(shape)
    if v.ndim > TS_MAX_DIMS:
        too_many_axes(name, v.ndim)
    for axis in range(v.ndim):
        v.shape[axis] = shape[axis]
        v.strides[axis] = strides[axis]
    v.data = <char*><uintptr_t>array.data.ptr
    v.dtype = dtype_code(array.dtype)
    v.itemsize = array.dtype.itemsize
    v.device = array.device.id
    v.writable = True
    return array


cdef object from_integers(list items):
    """A flat list of plain integers as an array, or None. NumPy's general way is far slower."""
    cdef cnp.npy_intp at, count = len(items)
    cdef int overflow = 0
    array = cnp.PyArray_SimpleNew(1, &count, cnp.NPY_INT64)
    cdef int64_t* values = <int64_t*>cnp.PyArray_DATA(<cnp.ndarray>array)
    for at in range(count):
        if type(items[at]) is not int:
            return None
        values[at] = PyLong_AsLongLongAndOverflow(items[at], &overflow)
        if overflow:
            return None
    return array


cdef object from_sequence(object items, str name):
    if isinstance(items, range) and items[LONGEST_RANGE:]:
        raise ValueError(f"{name} must be a range of at most {LONGEST_RANGE} items, got more")
    try:
        array = np.asarray(items)
    except (ValueError, TypeError, RuntimeError) as error:
        kind = ValueError if isinstance(error, ValueError) else TypeError
        raise kind(f"{name} must be a rectangular list of numbers: {error}") from None
    if array.size == 0:
        return array.astype(np.int64)
    if array.dtype == object or (array.dtype.kind == "f" and abs(array).max() >= 2.0**63):
        # NumPy turns integers that are too large for int64 into floats or objects.
        exact = np.asarray(items, dtype=object)
        if all([isinstance(item, int) for item in exact.flat]):
            if exact.min() < 0 or exact.max() >> 64:
                raise ValueError(f"{name} holds an integer that does not fit in 64 bits")
            return exact.astype(np.uint64)
    return array


cdef object view_other(object array, str name, View* v):
    if isinstance(array, (list, tuple, range)):
        return view_numpy(from_sequence(array, name), name, v)
    if is_cupy(array):
        return view_cupy(array, name, v)
    if hasattr(array, "__dlpack__") and hasattr(array, "__dlpack_device__"):
        return view_exporter(array, name, v)
    if hasattr(array, "__cuda_array_interface__"):
        owner = view_cupy(import_cupy().asarray(array), name, v)
        v.writable = not array.__cuda_array_interface__["data"][1]
        return owner
    if PyObject_CheckBuffer(array):
        return view_numpy(np.asarray(memoryview(array)), name, v)
    raise TypeError(f"{name} must be an array or a list, got {type(array).__name__}")


cdef int check_aligned(const View* v, str name) except -1:
    cdef uintptr_t offsets = <uintptr_t>v.data
    cdef int axis
    for axis in range(v.ndim):
        offsets |= v.strides[axis]
    if v.dtype != TS_OTHER and offsets % v.itemsize:
        raise ValueError(f"{name} must be aligned to its {v.itemsize}-byte elements on CUDA")
    return 0


cdef inline object view_array(object array, str name, bint as_stored, View* v):
    if cnp.PyArray_Check(array):
        return view_numpy(<cnp.ndarray>array, name, v)
    if type(array) is list and (integers := from_integers(array)) is not None:
        return view_numpy(integers, name, v)
    if is_torch(array):
        owner = view_tensor(array, name, as_stored, v)
    else:
        owner = view_other(array, name, v)
    if v.data == NULL:
        v.data = <char*>NOTHING
    if v.device != HOST:
        check_aligned(v, name)
    return owner


cdef object view_any(object array, str name, View* v):
    return view_array(array, name, False, v)


cdef object view_stored(object array, str name, View* v):
    """For moving bytes within an array: a lazily negated tensor is viewed, and not copied."""
    return view_array(array, name, True, v)


cdef object view_converted(object owner, str name, str kinds, str expected, View* v):
    """Copies a NumPy array into the native byte order. Any other dtype is a TypeError."""
    if isinstance(owner, np.ndarray) and owner.dtype.kind in kinds and not owner.dtype.isnative:
        owner = view_numpy(owner.astype(owner.dtype.newbyteorder()), name, v)
        if v.dtype != TS_OTHER:
            return owner
    raise TypeError(f"{name} must be {expected}, got {dtype_of(owner, v)}")


cdef object view_integers(object array, str name, View* v):
    owner = view_any(array, name, v)
    if v.dtype <= TS_UINT64:
        return owner
    return view_converted(owner, name, "iu", "integers", v)


cdef object view_floats(object array, str name, View* v):
    owner = view_any(array, name, v)
    if v.dtype <= TS_UINT64 and isinstance(array, (list, tuple)):
        return view_numpy(owner.astype(np.float64), name, v)
    if not TS_FLOAT16 <= v.dtype <= TS_FLOAT64:
        return view_converted(owner, name, "f", "float16, bfloat16, float32 or float64", v)
    return owner


cdef object place_of(object array, const View* v):
    global torch_host
    if cnp.PyArray_Check(array):
        return NUMPY
    if v.device != HOST or not is_torch(array):
        return place_for(array, v.device)
    if torch_host is None:
        torch_host = place_for(array, HOST)
    return torch_host


cdef object new_array(object place, tuple shape, object dtype, View* v):
    return view_any(place.empty(shape, dtype), "the result", v)


def read_integers(array, str name):
    """An int64 NumPy copy, for code off the hot path. On CUDA it waits for the device."""
    cdef View v
    owner = view_integers(array, name, &v)
    if v.device != HOST:
        owner = place_of(array, &v).download(owner if is_cupy(owner) or is_torch(owner) else array)
    elif not isinstance(owner, np.ndarray):
        owner = owner.numpy() if is_torch(owner) else np.from_dlpack(array)
    if v.dtype == TS_UINT64 and owner.max(initial=0) >> 63:
        raise ValueError(f"{name} must fit in int64, got {owner.max()}")
    return owner.astype(np.int64)


cdef int number_numpy_types() except -1:
    for number in range(32):
        NUMPY_CODES[number] = TS_OTHER
    for letter in "?bhilqBHILQefd":
        NUMPY_CODES[np.dtype(letter).num] = dtype_code(np.dtype(letter))
    return 0


number_numpy_types()
