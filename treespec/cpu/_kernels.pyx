# distutils:sources=[treespec/cpu/avx2.c,treespec/cpu/avx512.c,treespec/cpu/avx512_vnni.c,treespec/cpu/avx512_bf16.c]
# distutils: libraries = m
"""Runs the kernels of ``kernels.h`` on torch tensors, without autograd.

Each function returns None if its kernel does not support the arguments, and the caller then falls
back to torch's operations.
"""

from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdint cimport int64_t, uintptr_t
from libc.string cimport memset

from treespec.core._arrays cimport HOST, View, shape_of, view_any
from treespec.core._jobs cimport TS_BFLOAT16, TS_BOOL, TS_FLOAT16, TS_FLOAT32, TS_INT64, ts_array

import ctypes

import numpy as np
import torch


SILU, GELU, GELU_TANH, SIGMOID, TANH = TS_SILU, TS_GELU, TS_GELU_TANH, TS_SIGMOID, TS_TANH

cdef object Tensor = torch.Tensor, Parameter = torch.nn.Parameter, ndarray = np.ndarray
cdef object thread_count = torch.get_num_threads
cdef tuple TORCH_MODE_CHECKS = (
    torch.is_grad_enabled,
    torch._C._len_torch_dispatch_stack,
    torch._C._get_tracing_state,
    torch._C._are_functorch_transforms_active,
)
# The function that runs work on torch's OpenMP threads. A second thread pool would compete with
# those threads for the cores.
cdef ts_parallel parallel = <ts_parallel><uintptr_t>(
    ctypes.cast(getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None), ctypes.c_void_p)
    .value or 0
)


def instruction_sets():
    """Maps each supported instruction set's name to its kernels' address, slowest first."""
    cdef dict found = {}
    cdef const ts_kernels* each
    while parallel:
        each = ts_supported_kernels(len(found))
        if each == NULL:
            break
        found[each.name.decode()] = <uintptr_t>each
    return found


def use(uintptr_t address):
    """Selects the kernels at `address`, or none if it is 0. Returns the previous address."""
    global kernels
    earlier, kernels = <uintptr_t>kernels, <const ts_kernels*>address
    return earlier


cdef void do_nothing(void* shared) noexcept nogil:
    pass


def start_team(unsigned count):
    """Gives the calling thread an OpenMP team of `count`, which sleeps until that thread ends."""
    if parallel:
        with nogil:
            parallel(do_nothing, NULL, count, 0)


def is_available():
    return kernels != NULL


def can_replace_torch():
    """Whether the kernels are available and may replace torch's operations in this context.

    They may not under autograd, autocast, tracing, a dispatch mode or a functorch transform, since
    each of those needs to see the operations.
    """
    if kernels == NULL:
        return False
    for is_active in TORCH_MODE_CHECKS:
        if is_active():
            return False
    return not torch.is_autocast_enabled("cpu")


use([0, *instruction_sets().values()].pop())


cdef ts_threads torch_threads() except *:
    return ts_threads(parallel, thread_count())


cdef bint describe(object tensor, View* v) except -1:
    """Fills `v`, and returns whether `tensor` is a plain CPU tensor, neither empty nor 0-d."""
    cdef int axis
    if kernels == NULL or (type(tensor) is not Tensor and type(tensor) is not Parameter):
        return False
    try:
        if view_any(tensor, "tensor", v) is not tensor:  # A lazily negated tensor gets copied.
            return False
    except (TypeError, ValueError):
        return False
    for axis in range(v.ndim):
        if v.shape[axis] == 0:
            return False
    return v.device == HOST and v.ndim > 0


cdef bint has_unit_stride(const View* v) noexcept:
    return v.strides[v.ndim - 1] == v.itemsize or v.shape[v.ndim - 1] == 1


cdef bint is_float(const View* v) noexcept:
    return v.dtype == TS_FLOAT32 or v.dtype == TS_BFLOAT16 or v.dtype == TS_FLOAT16


cdef bint describe_like(object tensor, View* v, const View* other) except -1:
    """Like `describe`, but also requires the dtype of `other` and a contiguous last axis."""
    return describe(tensor, v) and v.dtype == other.dtype and has_unit_stride(v)


cdef ts_array as_array(const View* v, int axes) noexcept:
    """Converts a view to a `ts_array` with the strides of the `axes` axes before the last.

    An axis that is missing or has size 1 gets a stride of 0, so it broadcasts.
    """
    cdef ts_array array
    cdef int axis, source
    memset(&array, 0, sizeof(array))
    array.data, array.dtype = v.data, v.dtype
    for axis in range(axes):
        source = v.ndim - 1 - axes + axis
        if source >= 0 and v.shape[source] > 1:
            array.strides[axis] = v.strides[source]
    return array


cdef int64_t count_rows(const View* v) noexcept:
    """The product of all sizes but the last, or 0 if the array is not contiguous."""
    cdef int64_t count = 1
    cdef int axis
    for axis in reversed(range(v.ndim)):
        if v.shape[axis] > 1 and v.strides[axis] != count * v.itemsize:
            return 0
        count *= v.shape[axis]
    return count // v.shape[v.ndim - 1]


cdef object new_result(object like, tuple shape, char** data):
    cdef View v
    result = like.new_empty(shape)
    view_any(result, "result", &v)
    data[0] = v.data
    return result


cdef int check_memory(bint has_memory) except -1:
    if not has_memory:
        raise MemoryError("a CPU kernel could not allocate its scratch memory")
    return 0


cdef object start_product(
    ts_product_job* job, ts_factor* factor, object inputs, View* x, const View* w, int depth_axis
):
    """Fills in a product by the last two axes of `w`. Returns the inputs' owner, or None."""
    cdef int column_axis = 2 * w.ndim - 3 - depth_axis
    if not (describe(inputs, x) and is_float(x) and x.dtype == w.dtype):
        return None
    memset(factor, 0, sizeof(ts_factor))
    factor.weights, factor.columns, job.depth = w.data, w.shape[column_axis], w.shape[depth_axis]
    if w.strides[depth_axis] == w.itemsize or job.depth == 1:
        job.format, factor.stride = dense_format(w.dtype), w.strides[column_axis]
    elif w.strides[column_axis] == w.itemsize or factor.columns == 1:
        job.format, factor.stride = TS_DEPTH_FIRST, w.strides[depth_axis]
    else:
        return None
    if x.shape[x.ndim - 1] != job.depth:
        return None
    if not count_rows(x):
        describe(inputs := inputs.contiguous(), x)
    job.inputs, job.factors, job.count = as_array(x, 0), factor, 1
    job.rows = factor.rows = count_rows(x)
    job.inputs.strides[0], x.shape[x.ndim - 1] = job.depth * x.itemsize, factor.columns
    return inputs


cdef int run_product(const ts_product_job* job) except -1:
    cdef bint has_memory
    threads = torch_threads()
    with nogil:
        has_memory = kernels.multiply(job, threads)
    return check_memory(has_memory)


def multiply(inputs, weight, bias, bint transposed=False):
    """Returns ``inputs @ weight.T + bias``, or ``inputs @ weight + bias`` if `transposed`."""
    cdef View x, w, b
    cdef ts_product_job job
    cdef ts_factor factor
    if not describe(weight, &w) or w.ndim != 2:
        return None
    if (inputs := start_product(&job, &factor, inputs, &x, &w, not transposed)) is None:
        return None
    if bias is not None:
        if not (describe_like(bias, &b, &x) and b.ndim == 1 and b.shape[0] == factor.columns):
            return None
        factor.bias = b.data
    outputs = new_result(inputs, shape_of(&x), &factor.outputs)
    run_product(&job)
    return outputs


def multiply_groups(inputs, weights, list ends):
    """Multiplies the rows up to each of `ends` by that group's ``[depth, columns]`` weights."""
    cdef View x, w
    cdef ts_product_job job
    cdef ts_factor first
    cdef int64_t group, end, row = 0
    if not describe(weights, &w) or w.ndim != 3 or w.shape[0] != len(ends):
        return None
    if (inputs := start_product(&job, &first, inputs, &x, &w, 1)) is None or x.ndim != 2:
        return None
    if ends != sorted(ends) or ends[0] < 0 or ends[len(ends) - 1] != job.rows:
        return None
    outputs = new_result(inputs, shape_of(&x), &first.outputs)
    cdef ts_factor* factors = <ts_factor*>PyMem_Malloc(len(ends) * sizeof(ts_factor))
    check_memory(factors != NULL)
    try:
        for group, end in enumerate(ends):
            factors[group] = first
            factors[group].weights += group * w.strides[0]
            factors[group].first_row, factors[group].rows, row = row, end - row, end
        job.factors, job.count = factors, len(ends)
        run_product(&job)
    finally:
        PyMem_Free(factors)
    return outputs


cdef object map_rows(int function, object inputs, tuple operands, float epsilon=0, float offset=0):
    cdef View x, v
    cdef ts_rowwise_job job
    cdef int axis, index
    cdef bint has_memory
    if not (describe(inputs, &x) and is_float(&x) and has_unit_stride(&x) and x.ndim <= 4):
        return None
    memset(&job, 0, sizeof(job))
    job.function, job.numbers[0], job.numbers[1] = function, epsilon, offset
    job.inputs, job.size = as_array(&x, 3), x.shape[x.ndim - 1]
    job.dtype, job.rotated = x.dtype, job.size
    if function == TS_ROTATE and job.size % 2:
        return None
    for axis in range(3):
        job.counts[axis] = x.shape[x.ndim - 4 + axis] if x.ndim + axis >= 4 else 1
    for index in range(len(operands)):
        if not describe_like(operands[index], &v, &x):
            return None
        if v.ndim > x.ndim or v.shape[v.ndim - 1] != job.size:
            return None
        for axis in range(v.ndim):
            if v.shape[axis] != 1 and v.shape[axis] != x.shape[x.ndim - v.ndim + axis]:
                return None
        job.operands[index] = as_array(&v, 3)
    outputs = new_result(inputs, shape_of(&x), &job.outputs)
    threads = torch_threads()
    with nogil:
        has_memory = kernels.map_rows(&job, threads)
    check_memory(has_memory)
    return outputs


def rms_norm(inputs, weight, float epsilon, float offset=0):
    """Returns the RMS-normalised inputs times ``offset + weight``."""
    return map_rows(TS_RMS_NORM, inputs, (weight,), epsilon, offset)


def rotate(inputs, cosines, sines):
    """Applies the rotary embedding that pairs the first half of the last axis with the second."""
    return map_rows(TS_ROTATE, inputs, (cosines, sines))


def activate(int function, inputs):
    """`SILU`, `GELU` or `GELU_TANH` of the inputs."""
    return map_rows(checked_activation(function), inputs, ())


cdef int checked_activation(int function) except -1:
    if function not in (TS_SILU, TS_GELU, TS_GELU_TANH):
        raise ValueError(f"the activation must be SILU, GELU or GELU_TANH, got {function}")
    return function


cdef bint describe_any(object array, View* v) except -1:
    """Like `describe`, but also takes a NumPy array."""
    if type(array) is not ndarray:
        return describe(array, v)
    view_any(array, "array", v)
    return v.ndim > 0 and array.size > 0


cdef const int64_t* int64_data(object integers, int64_t count) except? NULL:
    cdef View v
    if describe_any(integers, &v) and v.dtype == TS_INT64:
        if count_rows(&v) * v.shape[v.ndim - 1] == count:
            return <const int64_t*>v.data
    return NULL


cdef bint describe_mask(object mask, View* v, int ndim, int64_t requests) except -1:
    return (
        describe_any(mask, v) and (is_float(v) or v.dtype == TS_BOOL) and has_unit_stride(v)
        and v.ndim == ndim and v.shape[0] in (1, requests)
    )


cdef bint read_layout(ts_attention_job* job, object layout) except -1:
    """Copies the layout into the job, and returns whether it fits the job's arrays.

    The values of `starts` and `past` are checked too, because the kernel uses them as indices.
    """
    cdef View v
    cdef int64_t request, rows
    starts, past, first, depths, tree_mask, key_mask, window = layout
    job.width = job.size = job.span
    if tree_mask is not None:
        if not describe_mask(tree_mask, &v, 3, job.requests) or v.shape[1] > v.shape[2]:
            return False
        job.tree_mask, job.width, job.size = as_array(&v, 2), v.shape[1], v.shape[2]
    if key_mask is not None:
        if not describe_mask(key_mask, &v, 2, job.requests) or v.shape[1] < job.slots:
            return False
        job.key_mask = as_array(&v, 1)
        job.key_mask.strides[1] = v.itemsize
    if window is not None:
        job.window, job.depths = min(window, 2**62), int64_data(depths, job.requests * job.width)
        if job.window < 1 or (job.depths == NULL and tree_mask is not None):
            return False
    job.starts = int64_data(starts, job.requests + 1)
    job.past, job.first = int64_data(past, job.requests), int64_data(first, job.requests)
    if job.starts == NULL or job.past == NULL or job.first == NULL:
        return False
    if job.starts[0] != 0 or job.starts[job.requests] > job.rows:
        return False
    for request in range(job.requests):
        rows = job.starts[request + 1] - job.starts[request]
        if not 0 <= rows <= job.width:
            return False
        if rows and not 0 <= job.past[request] <= job.slots - rows - (job.size - job.width):
            return False
    return True


cdef bint read_cache(ts_attention_job* job, object keys, object values, int dtype) except -1:
    """Adds the KV cache to a job whose rows, span and heads are already set."""
    cdef View k, v
    k.dtype = dtype
    if not (describe_like(values, &v, &k) and describe_like(keys, &k, &v)):
        return False
    if k.ndim != 4 or v.ndim != 4:
        return False
    if k.shape[0] != v.shape[0] or k.shape[1] != v.shape[1] or k.shape[2] != v.shape[2]:
        return False
    job.keys, job.values = as_array(&k, 3), as_array(&v, 3)
    job.requests, job.kv_heads, job.slots = k.shape[0], k.shape[1], k.shape[2]
    job.key_dim, job.value_dim = k.shape[3], v.shape[3]
    return job.heads % job.kv_heads == 0


cdef bint read_rows(
    ts_array* rows, object tensor, const View* query, int64_t heads, int64_t dim
) except -1:
    cdef View v
    if not describe_like(tensor, &v, query) or v.ndim != 4:
        return False
    rows[0] = as_array(&v, 3)
    return (
        v.shape[0] == query.shape[0] and v.shape[1] == heads
        and v.shape[2] == query.shape[2] and v.shape[3] == dim
    )


def attend(query, keys, values, layout, scoring, new_keys=None, new_values=None):
    """Tree attention from ``[B, H, N, D]`` queries to a ``[B, N, H, D]`` result.

    `layout` says which of the B * N rows belong to each request. Without a tree mask, each
    request's rows are a chain. `new_keys` and `new_values`, if given, have the layout of the
    queries and are first written to the rows' slots in the KV cache.
    """
    cdef View q, other
    cdef ts_attention_job job
    cdef bint has_memory
    if not (describe(query, &q) and is_float(&q) and has_unit_stride(&q) and q.ndim == 4):
        return None
    memset(&job, 0, sizeof(job))
    job.query = as_array(&q, 3)
    job.rows, job.heads, job.span = q.shape[0] * q.shape[2], q.shape[1], q.shape[2]
    if not (read_cache(&job, keys, values, q.dtype) and read_layout(&job, layout)):
        return None
    if q.shape[3] != job.key_dim:
        return None
    if new_keys is not None and not (
        read_rows(&job.new_keys, new_keys, &q, job.kv_heads, job.key_dim)
        and read_rows(&job.new_values, new_values, &q, job.kv_heads, job.value_dim)
    ):
        return None
    scale, softcap, sinks = scoring
    job.scale, job.softcap = scale, softcap or 0
    if sinks is not None:
        sinks = sinks.detach().float().contiguous()
        if not describe(sinks, &other) or shape_of(&other) != (job.heads,):
            return None
        job.sinks = <const float*>other.data
    outputs = new_result(query, (q.shape[0], job.span, job.heads, job.value_dim), &job.outputs)
    threads = torch_threads()
    with nogil:
        has_memory = kernels.attend(&job, threads)
    check_memory(has_memory)
    return outputs
