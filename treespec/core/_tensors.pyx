"""torch's tensors, which may have no memory behind them, or not the memory that they claim.

Python describes a tensor safely, but each of its calls costs as much as a step's work. So once it
has found tensors with some dispatch keys to be plain, later ones go through torch's C interface.
"""

from cpython.object cimport PyObject_TypeCheck, PyTypeObject
from libc.stdint cimport int32_t, int64_t, uint64_t, uintptr_t
from posix.dlfcn cimport RTLD_LAZY, dlopen, dlsym

from treespec.core._arrays cimport HOST, View
from treespec.core._jobs cimport TS_MAX_DIMS

import os
import sys
from contextlib import suppress

from treespec.core._places import DTYPES


cdef enum:
    MOST_KINDS = 16
    TENSOR_WORDS = 4  # of a tensor's Python object, where its TensorImpl is looked for
    IMPL_WORDS = 26   # torch holds a TensorImpl to this size

# A handle is the address of a pointer to a TensorImpl. These give 0 on success.
ctypedef int32_t (*Getter)(void* handle, void* result) noexcept nogil
ctypedef int32_t (*StreamGetter)(int32_t device, void** stream) noexcept nogil

# Tensors with one set of dispatch keys and one dtype, which Python has found plain.
cdef struct Kind:
    uint64_t keys
    int32_t scalar_type
    int dtype, itemsize
    bint on_host

cdef object torch = None, tensor_class = None
cdef Getter get_dim, get_sizes, get_strides, get_data, get_dtype, get_device, get_offset, get_bytes
cdef StreamGetter get_stream = NULL
cdef void (*bump_version)(void* handle) noexcept nogil
cdef int impl_word = 0, keys_word = 0, version_word = 0  # 0 if the C interface is not to be used
cdef Kind kinds[MOST_KINDS]
cdef int kinds_seen = 0


cdef bint is_torch(object array) except -1:
    global torch, tensor_class
    if tensor_class is None:
        found = getattr(sys.modules.get("torch"), "Tensor", None)
        if found is None or not isinstance(array, found):
            return False
        torch = sys.modules["torch"]
        bind()
        tensor_class = found
    return PyObject_TypeCheck(array, <PyTypeObject*>tensor_class)


cdef int bind() except -1:
    global get_dim, get_sizes, get_strides, get_data, get_dtype, get_device, get_offset, get_bytes
    global get_stream, bump_version
    cdef void* library = dlopen(os.fsencode(torch._C.__file__), RTLD_LAZY)
    if library == NULL:
        return 0
    get_dim = <Getter>dlsym(library, "aoti_torch_get_dim")
    get_sizes = <Getter>dlsym(library, "aoti_torch_get_sizes")
    get_strides = <Getter>dlsym(library, "aoti_torch_get_strides")
    get_data = <Getter>dlsym(library, "aoti_torch_get_data_ptr")
    get_dtype = <Getter>dlsym(library, "aoti_torch_get_dtype")
    get_device = <Getter>dlsym(library, "aoti_torch_get_device_index")
    get_offset = <Getter>dlsym(library, "aoti_torch_get_storage_offset")
    get_bytes = <Getter>dlsym(library, "aoti_torch_get_storage_size")
    get_stream = <StreamGetter>dlsym(library, "aoti_torch_get_current_cuda_stream")
    (<void**>&bump_version)[0] = dlsym(
        library, "_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE")
    if (get_dim and get_sizes and get_strides and get_data and get_dtype and get_device
            and get_offset and get_bytes and bump_version):
        try:
            find_words()
        except (AttributeError, RuntimeError, TypeError, ValueError):  # Private names may go.
            pass
    return 0


cdef int find_words() except -1:
    """Learns from samples where three words lie, since no two versions of torch need agree."""
    global impl_word, keys_word, version_word
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        with torch.inference_mode(False):
            plain, other = torch.empty(2, device="cpu"), torch.empty(2, device="cpu")
            samples = plain, torch._neg_view(plain), other
        with torch.inference_mode():
            samples += (torch.empty(2, device="cpu"),)
        impls = [each._cdata for each in samples]
        keys = [torch._C._dispatch_keys(each).raw_repr() for each in samples]
    objects = [id(each) for each in samples]
    impl = next_word(objects, TENSOR_WORDS, lambda words: words == impls)
    key = next_word(impls, IMPL_WORDS, lambda words: words == keys)
    # A view shares its base's version counter, and an inference tensor has none.
    version = next_word(impls, key, lambda w: w[0] == w[1] != w[2] and w[0] and w[2] and not w[3])
    impl_word, keys_word, version_word = impl, key, version
    return 0


cdef int next_word(list addresses, int count, test) except -1:
    for word in range(1, count):
        if test([(<uint64_t*><uintptr_t>address)[word] for address in addresses]):
            return word
    raise ValueError("no such word")


cdef inline uint64_t** handle_of(object tensor) noexcept:
    return <uint64_t**><void*>tensor + impl_word


cdef object view_tensor(object tensor, str name, bint as_stored, View* v):
    """A lazily negated or conjugated tensor gives a read-only copy, unless `as_stored`."""
    cdef int64_t offset = 0, stored = 0
    if not (impl_word and describe_quickly(handle_of(tensor), v, &offset, &stored)):
        tensor = describe(tensor, name, as_stored, v, &offset, &stored)
    cdef int64_t last = offset
    cdef int axis
    for axis in range(v.ndim):
        if v.shape[axis] == 0:
            return tensor
        last += (v.shape[axis] - 1) * v.strides[axis]
    if last + v.itemsize > stored or <uintptr_t>v.data == <uintptr_t>offset:
        raise TypeError(f"{name} must have memory behind it, but its storage is freed or too small")
    return tensor


cdef inline bint describe_quickly(
    uint64_t** handle, View* v, int64_t* offset, int64_t* stored
) noexcept:
    cdef const Kind* kind = NULL
    cdef int64_t* sizes
    cdef int64_t* strides
    cdef int64_t ndim
    cdef int32_t scalar_type = -1, device = HOST
    cdef int index
    get_dtype(handle, &scalar_type)
    for index in range(min(kinds_seen, MOST_KINDS)):
        if kinds[index].keys == handle[0][keys_word] and kinds[index].scalar_type == scalar_type:
            kind = &kinds[index]
            break
    if (
        kind == NULL or get_dim(handle, &ndim) or ndim > TS_MAX_DIMS or get_bytes(handle, stored)
        or stored[0] == 0 or get_sizes(handle, &sizes) or get_strides(handle, &strides)
        or get_data(handle, &v.data) or get_offset(handle, offset)
        or (not kind.on_host and get_device(handle, &device))
    ):
        return False
    v.ndim, v.dtype, v.itemsize = ndim, kind.dtype, kind.itemsize
    v.device, v.writable = device, True
    for index in range(ndim):
        v.shape[index], v.strides[index] = sizes[index], strides[index] * kind.itemsize
    offset[0] *= kind.itemsize
    return True


cdef object describe(
    object tensor, str name, bint as_stored, View* v, int64_t* offset, int64_t* stored
):
    device, is_lazy = tensor.device, tensor.is_neg() or tensor.is_conj()
    if not (device.type == "cpu" or (device.type == "cuda" and not torch.version.hip)):
        raise TypeError(f"{name} must be on the CPU or on NVIDIA's CUDA, got {device}")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise TypeError(f"{name} must be a dense tensor, got a sparse, nested or quantised one")
    if tensor.ndim > TS_MAX_DIMS:
        raise ValueError(f"{name} may have at most {TS_MAX_DIMS} axes, got {tensor.ndim}")
    if is_lazy and not as_stored:
        view_tensor(tensor, name, True, v)  # torch would copy from freed memory too.
        tensor = tensor.detach().resolve_conj().resolve_neg()
    try:
        storage = tensor.untyped_storage()
        if storage.device != device:
            raise RuntimeError(f"its storage is on {storage.device}")
        address, stored[0] = storage.data_ptr(), storage.nbytes()
    except RuntimeError as error:
        raise TypeError(f"{name} must have memory behind it, got a {type(tensor).__name__} that "
                        f"has none: {str(error).splitlines()[0]}") from None
    dtype_name = str(tensor.dtype).removeprefix("torch.")
    v.dtype = DTYPES.index(dtype_name) if dtype_name in DTYPES else len(DTYPES) - 1
    v.ndim, v.itemsize, v.writable = tensor.ndim, tensor.element_size(), as_stored or not is_lazy
    v.device = HOST if device.type == "cpu" else device.index
    for axis, (size, stride) in enumerate(zip(tensor.shape, tensor.stride())):
        v.shape[axis], v.strides[axis] = size, stride * v.itemsize
    offset[0] = tensor.storage_offset() * v.itemsize
    v.data = <char*><uintptr_t>(address + offset[0])
    if impl_word and address and not is_lazy and type(tensor) in (tensor_class, torch.nn.Parameter):
        remember(handle_of(tensor), v)
    return tensor


cdef void remember(uint64_t** handle, const View* v) noexcept:
    global kinds_seen
    cdef Kind* kind = &kinds[kinds_seen % MOST_KINDS]
    kind[0] = Kind(handle[0][keys_word], 0, v.dtype, v.itemsize, v.device == HOST)
    get_dtype(handle, &kind.scalar_type)
    kinds_seen = kinds_seen + 1 if kinds_seen < 2 * MOST_KINDS - 1 else MOST_KINDS


cdef int mark_written(object array) except -1:
    """If autograd has saved this tensor, it must learn that its gradient would now be wrong."""
    if tensor_class is None or not PyObject_TypeCheck(array, <PyTypeObject*>tensor_class):
        return 0
    if not impl_word:
        with suppress(RuntimeError):  # It has no counter, and so cannot have been saved.
            torch.autograd.graph.increment_version(array)
    elif handle_of(array)[0][version_word]:
        bump_version(handle_of(array))
    return 0


cdef void* torch_stream(int device) except? NULL:
    cdef void* stream = NULL
    if get_stream == NULL or get_stream(device, &stream):
        stream = <void*><uintptr_t>torch.cuda.current_stream(device).cuda_stream
    return stream


def use_c_interface(bint wanted):
    """For tests, after a first tensor. Returns whether it is in use."""
    global impl_word
    impl_word = 0
    if wanted:
        bind()
    return impl_word != 0
