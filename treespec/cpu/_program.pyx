"""A model's forward pass as a list of steps, which one call of C runs.

A step reads weights in place, and reads and writes registers: named blocks of scratch memory with
one line for each row of the pass. Every shape is checked here, since the kernels check none.
"""

from cpython.mem cimport PyMem_Calloc, PyMem_Free, PyMem_Realloc
from cpython.object cimport PyObject
from libc.stdint cimport INT64_MAX, int64_t
from libc.string cimport memcmp, memset

from treespec.core._arrays cimport View, shape_of
from treespec.core._jobs cimport TS_FLOAT32, ts_array
from treespec.cpu._four_bits cimport FourBits
from treespec.cpu._kernels cimport (
    TS_ADD,
    TS_ATTEND,
    TS_CONVOLVE,
    TS_DELTA_RULE,
    TS_DIVIDE,
    TS_EMBED,
    TS_EXPERTS,
    TS_PRODUCT,
    TS_RMS_NORM,
    TS_ROTATE,
    TS_ROWWISE,
    TS_SCALE,
    TS_SELECT,
    TS_SILU,
    TS_TANH,
    check_memory,
    count_rows,
    dense_format,
    describe,
    describe_any,
    has_unit_stride,
    int64_data,
    is_float,
    kernels,
    prefetch,
    read_cache,
    read_layout,
    torch_threads,
    ts_attention_job,
    ts_free_scratch,
    ts_operand,
    ts_pass,
    ts_scratch,
    ts_step,
)

import numpy as np


class Unsupported(ValueError):
    """The kernels cannot take these arrays, or they do not fit together."""


cdef int require(bint condition, str what) except -1:
    if not condition:
        raise Unsupported(what)
    return 0


cdef inline int64_t itemsize_of(int64_t dtype) noexcept:
    return 4 if dtype == TS_FLOAT32 else 2


# What the steps assume of a weight.
cdef struct Weight:
    void* tensor
    char* data
    int64_t dtype, ndim
    int64_t[3] shape, strides


cdef Weight weight_in(object tensor, const View* v) noexcept:
    cdef Weight found
    cdef int axis
    memset(&found, 0, sizeof(found))
    found.tensor, found.data, found.dtype, found.ndim = <void*>tensor, v.data, v.dtype, v.ndim
    for axis in range(min(3, v.ndim)):
        found.shape[axis], found.strides[axis] = v.shape[axis], v.strides[axis]
    return found


cdef class Value:
    """Each row's ``[heads, size]`` numbers in a register."""

    cdef ts_operand held

    @property
    def width(self):
        return self.held.heads * self.held.size

    def heads(self, int64_t size, int64_t start=0, count=None, stride=None):
        """Views `count` runs of `size` numbers as heads. They begin at `start`, `stride` apart."""
        cdef Value view = Value.__new__(Value)
        cdef int64_t itemsize = itemsize_of(self.held.array.dtype), width = self.width
        cdef int64_t step = size if stride is None else stride
        require(
            self.held.heads == 1 or self.held.array.strides[1] == self.held.size * itemsize,
            "a view of heads that lie apart")
        require(0 < size <= step and start >= 0, "an empty head")
        require(count is not None or width % step == 0, "heads that do not fill a row")
        view.held = self.held
        view.held.size, view.held.heads = size, width // step if count is None else count
        require(
            view.held.heads > 0 and start + (view.held.heads - 1) * step + size <= width,
            "heads past the end of a row")
        view.held.offset += start * itemsize
        view.held.array.strides[1] = step * itemsize
        return view

    def whole(self):
        return self.heads(self.width)


cdef class Program:
    """Each method but the last three adds steps, and returns their result in the register `out`.

    A program serves one pass at a time.
    """

    cdef ts_step* steps
    cdef ts_scratch scratch
    cdef ts_pass last  # what `commit` needs of the last pass
    cdef int64_t count, tokens, attentions
    cdef int64_t early_registers  # how many were named before `select`, and so have all the rows
    cdef double size  # the weights that a row is multiplied by
    cdef dict registers  # by name: [its number, its bytes for a row]
    cdef Weight* weights
    cdef list tensors, state_shapes  # `tensors` keeps the weights alive
    cdef list packed  # and this the matrices in 4 bits
    cdef object memory, held

    def __cinit__(self):
        self.registers, self.tensors, self.packed, self.state_shapes = {}, [], [], []
        self.early_registers = INT64_MAX

    def __dealloc__(self):
        PyMem_Free(self.steps)
        PyMem_Free(self.weights)
        PyMem_Free(self.last.registers)
        PyMem_Free(<void*>self.last.attentions)
        PyMem_Free(<void*>self.last.states)
        ts_free_scratch(&self.scratch)

    cdef ts_step* add_step(self, int kind, Value result) except NULL:
        require(self.memory is None, "a step after the first pass")
        if self.count % 64 == 0:
            self.steps = <ts_step*>resized(self.steps, (self.count + 64) * sizeof(ts_step))
        cdef ts_step* step = &self.steps[self.count]
        memset(step, 0, sizeof(ts_step))
        step.kind, step.result = kind, result.held
        self.count += 1
        return step

    cdef Value value(self, name, int64_t heads, int64_t size, int64_t dtype):
        cdef Value value = Value.__new__(Value)
        cdef int64_t line = size * itemsize_of(dtype)
        entry = self.registers.setdefault(name, [1 + len(self.registers), 0])
        entry[1] = max(entry[1], heads * line)
        value.held.in_register, value.held.heads, value.held.size = entry[0], heads, size
        value.held.array.dtype = dtype
        value.held.array.strides[0], value.held.array.strides[1] = heads * line, line
        return value

    cdef ts_operand weight(self, tensor, int ndim, View* v) except *:
        """A weight of one axis is the same for every row and head."""
        cdef ts_operand found
        require(
            describe(tensor, v) and is_float(v) and has_unit_stride(v) and v.ndim == ndim,
            "a weight that is not a plain float tensor on the CPU")
        if (count := len(self.tensors)) % 64 == 0:
            self.weights = <Weight*>resized(self.weights, (count + 64) * sizeof(Weight))
        self.weights[count] = weight_in(tensor, v)
        self.tensors.append(tensor)
        memset(&found, 0, sizeof(found))
        found.array.data, found.array.dtype, found.size = v.data, v.dtype, v.shape[ndim - 1]
        found.heads = v.shape[ndim - 2] if ndim > 1 else 1
        found.array.strides[1] = v.strides[ndim - 2] if ndim > 1 else 0
        found.array.strides[0] = v.strides[0] if ndim > 2 else 0
        return found

    cdef ts_operand vector(self, tensor, int64_t size) except *:
        cdef View v
        cdef ts_operand found = self.weight(tensor, 1, &v)
        require(found.size == size, "a weight of the wrong size")
        return found

    cdef ts_operand matrix(self, tensor, int ndim, Value x, int64_t depth) except *:
        """It may be `FourBits`, which takes rows of any dtype."""
        cdef View v
        cdef ts_operand found
        if isinstance(tensor, FourBits):
            require(len(tensor.shape) == ndim, "a matrix of the wrong size")
            self.packed.append(tensor)
            found = (<FourBits>tensor).held
            found.array.dtype = x.held.array.dtype
        else:
            found = self.weight(tensor, ndim, &v)
            found.format = dense_format(v.dtype)
        require(x.held.heads == 1 and found.size == depth, "a matrix of the wrong size")
        require(found.array.dtype == x.held.array.dtype, "a matrix of another dtype than its rows")
        self.size += found.heads * found.size
        return found

    cdef ts_step* add_rowwise(self, int function, Value x, Value result) except NULL:
        cdef ts_step* step = self.add_step(TS_ROWWISE, result)
        step.function, step.operands[0] = function, x.held
        return step

    cdef Value like(self, Value x, out):
        return self.value(out, x.held.heads, x.held.size, x.held.array.dtype)

    def embed(self, table, out):
        """Looks the pass's tokens up. Without tokens, the register must be given to `run`."""
        cdef View v
        cdef ts_operand rows = self.weight(table, 2, &v)
        cdef Value result = self.value(out, 1, rows.size, v.dtype)
        require(not self.tokens, "a second embedding")
        rows.array.strides[0], self.tokens = v.strides[0], v.shape[0]
        self.add_step(TS_EMBED, result).operands[0] = rows
        return result

    def given(self, example, name):
        """A register that `run` is always given, with the dtype and the last axis of `example`."""
        cdef View v
        require(describe(example, &v) and is_float(&v), "an input that is not a float tensor")
        cdef Value result = self.value(name, 1, v.shape[v.ndim - 1], v.dtype)
        result.held.array.strides[1] = 0
        return result

    def multiply(self, Value x, list layers):
        """Multiplies `x` by each (weight, bias, out) in `layers`, as one job."""
        cdef int64_t dtype = x.held.array.dtype
        cdef ts_operand weight, bias
        cdef ts_step* step
        cdef Value result
        results = []
        for tensor, bias_tensor, out in layers:
            weight = self.matrix(tensor, 2, x, x.held.size)
            require(
                not results or weight.format == self.steps[self.count - 1].operands[1].format,
                "matrices of two formats in one job")
            result = self.value(out, 1, weight.heads, dtype)
            memset(&bias, 0, sizeof(bias))
            if bias_tensor is not None:
                bias = self.vector(bias_tensor, weight.heads)
                require(bias.array.dtype == dtype, "a bias of another dtype than its matrix")
            step = self.add_step(TS_PRODUCT, result)
            step.operands[0], step.operands[1], step.operands[2] = x.held, weight, bias
            step.count = len(layers) - len(results)
            results.append(result)
        return results

    def normalise(self, Value x, weight, float epsilon, float offset, out):
        """The RMS norm of each head, times ``offset + weight``."""
        cdef ts_operand scales = self.vector(weight, x.held.size)
        cdef Value result = self.like(x, out)
        cdef ts_step* step = self.add_rowwise(TS_RMS_NORM, x, result)
        step.operands[1], step.numbers[0], step.numbers[1] = scales, epsilon, offset
        return result

    def rotate(self, Value x, Value cosines, Value sines, out):
        """The rotary embedding of as many of each head's first numbers as there are cosines."""
        require(cosines.held.size == sines.held.size <= x.held.size, "too many angles")
        cdef Value result = self.like(x, out)
        cdef ts_step* step = self.add_rowwise(TS_ROTATE, x, result)
        step.operands[1], step.operands[2] = cosines.held, sines.held
        return result

    def add(self, Value x, Value other, float factor, out):
        """``x + factor * other``, in the dtype of `x`."""
        require(same_shape(x, other), "a sum of two shapes")
        cdef Value result = self.like(x, out)
        cdef ts_step* step = self.add_rowwise(TS_ADD, x, result)
        step.operands[1], step.numbers[0] = other.held, factor
        return result

    def scale(self, Value x, float factor, out, *, bint divides=False, like=None):
        """``x * factor`` or ``x / factor``, in the dtype of `x` or of the tensor `like`."""
        cdef View v
        v.dtype = x.held.array.dtype
        require(like is None or describe(like, &v) and is_float(&v), "a dtype that is no float")
        cdef Value result = self.value(out, x.held.heads, x.held.size, v.dtype)
        self.add_rowwise(TS_DIVIDE if divides else TS_SCALE, x, result).numbers[0] = factor
        return result

    def activate(self, int function, Value x, Value times, out):
        """An activation of `x`, multiplied by `times` unless that is None."""
        require(TS_SILU <= function <= TS_TANH, "an unknown activation")
        require(times is None or same_shape(x, times), "a product of two shapes")
        cdef Value result = self.like(x, out)
        cdef ts_step* step = self.add_rowwise(function, x, result)
        if times is not None:
            step.operands[1] = times.held
        return result

    def attend(self, Value query, Value key, Value value, float scale, float softcap, out):
        """Caches the keys and values, and attends over the next of the `caches` of `run`."""
        require(
            same_shape(key, value) and query.held.size == key.held.size
            and query.held.heads % key.held.heads == 0
            and query.held.array.dtype == key.held.array.dtype == value.held.array.dtype,
            "queries, keys and values that do not fit together")
        cdef Value result = self.like(query, out)
        cdef ts_step* step = self.add_step(TS_ATTEND, result)
        step.operands[0], step.operands[1], step.operands[2] = query.held, key.held, value.held
        step.numbers[0], step.numbers[1], step.index = scale, softcap, self.attentions
        self.attentions += 1
        return result

    def mix_experts(
        self, Value x, Value logits, gate_up, down, int function, int64_t count, bint renormalises,
        out,
    ):
        """The gated MLPs of each row's `count` likeliest experts, weighted by their softmax."""
        cdef ts_operand first = self.matrix(gate_up, 3, x, x.held.size)
        cdef ts_operand second = self.matrix(down, 3, x, first.heads // 2)
        require(
            0 < count <= gate_up.shape[0] == down.shape[0] == logits.held.size
            and logits.held.heads == 1 and first.heads % 2 == 0 and second.heads == x.held.size
            and logits.held.array.dtype == x.held.array.dtype and TS_SILU <= function <= TS_TANH,
            "experts that do not fit together")
        cdef Value result = self.like(x, out)
        cdef ts_step* step = self.add_step(TS_EXPERTS, result)
        step.operands[0], step.operands[1] = x.held, logits.held
        step.operands[2], step.operands[3] = first, second
        step.function, step.count, step.numbers[0] = function, count, renormalises
        return result

    def convolve(self, Value x, weight, out):
        """SiLU of a causal convolution, by a ``[channels, 1, taps]`` weight.

        Its state is the next of the `states` of `run`. No later step may write to `x`.
        """
        cdef View v
        cdef ts_operand taps = self.weight(weight, 3, &v)
        require(
            x.held.heads == v.shape[1] == 1 and count_rows(&v) == x.held.size,
            "a convolution of the wrong size")
        cdef Value result = self.like(x, out)
        cdef ts_step* step = self.add_step(TS_CONVOLVE, result)
        step.operands[0], step.operands[1] = x.held, taps
        step.count, step.index = taps.size, len(self.state_shapes)
        self.state_shapes.append((taps.size, x.held.size))
        return result

    def delta_rule(
        self, Value query, Value key, Value value, Value rates, Value steps, log_scales, biases, out
    ):
        """The gated delta rule. Its state is the next of the `states` of `run`.

        A head writes at ``sigmoid(rate)``, and its log decay is
        ``-exp(log_scale) * softplus(step + bias)``.
        """
        cdef int64_t heads = value.held.heads, index = len(self.state_shapes)
        require(
            same_shape(query, key) and heads % key.held.heads == 0 and same_shape(rates, steps)
            and (rates.held.heads, rates.held.size) == (1, heads),
            "a delta rule of the wrong size")
        cdef ts_operand scales = self.vector(log_scales, heads), shifts = self.vector(biases, heads)
        cdef Value result = self.like(value, out), writes = self.value(
            ("writes", index), heads, key.held.size + value.held.size + 1, TS_FLOAT32)
        cdef ts_step* step = self.add_step(TS_DELTA_RULE, result)
        step.operands[0], step.operands[1], step.operands[2] = query.held, key.held, value.held
        step.operands[3], step.operands[4] = rates.held, steps.held
        step.operands[5], step.operands[6], step.operands[7] = scales, shifts, writes.held
        step.index = index
        self.state_shapes.append((heads, key.held.size, value.held.size))
        return result

    def select(self, Value x, out):
        """Keeps only the `scored` rows of `run`, for all the steps that follow."""
        require(x.held.heads == 1, "a selection of heads")
        self.early_registers = min(self.early_registers, len(self.registers))
        cdef Value result = self.like(x, out)
        self.add_step(TS_SELECT, result).operands[0] = x.held
        return result

    def is_current(self):
        """Whether every weight is still where it was when its step was added."""
        cdef View v
        cdef Weight found
        cdef Py_ssize_t at, count = len(self.tensors)
        for at in range(count):
            # The last pass has pushed the tensors out of the caches. Fetch each one's object, and
            # a few turns later the structure of torch's that it points to.
            prefetch(self.weights[min(at + 8, count - 1)].tensor)
            prefetch_fields(self.weights[min(at + 4, count - 1)].tensor)
            tensor = <object>self.weights[at].tensor
            if not describe(tensor, &v):
                return False
            found = weight_in(tensor, &v)
            if memcmp(&found, &self.weights[at], sizeof(Weight)):
                return False
        return True

    def run(self, int64_t rows, tokens, scored, dict given, list caches, states=(), trees=None):
        """Runs a pass over `rows` packed rows. The caller must have checked `is_current`.

        `given` has a contiguous array for each register that the caller fills or reads; those
        written after `select` need only the `scored` rows. `caches` has (keys, values, layout)
        for each attention. With `states`, `trees` is each request's first row and its parents.
        """
        cdef ts_pass* job = &self.last
        require(rows > 0, "no rows")
        job.steps, job.count, job.rows, job.last_rows = self.steps, self.count, rows, NULL
        job.multiplications, self.held = rows * self.size, None
        job.tokens = NULL
        if tokens is not None:
            job.tokens = indices(tokens, rows, self.tokens)
        job.scored_count = len(scored)
        job.scored = NULL
        if len(scored):
            job.scored = indices(scored, len(scored), rows)
        require(len(scored) <= rows, "more scored rows than rows")
        self.place_registers(given)
        self.read_caches(caches)
        self.read_states(states, trees)
        self.launch()
        self.held = states, trees

    def commit(self, last_rows):
        """Advances each request's recurrent states to that row of the last pass, or not for -1."""
        require(self.held is not None, "a commit without a pass")
        self.last.last_rows = int64_data(last_rows, self.last.requests)
        require(self.last.last_rows != NULL, "not one last row for each request")
        self.launch()

    cdef int launch(self) except -1:
        cdef bint has_memory
        threads = torch_threads()
        with nogil:
            has_memory = kernels.run_pass(&self.last, threads, &self.scratch)
        return check_memory(has_memory)

    cdef int place_registers(self, dict given) except -1:
        cdef View v
        cdef int64_t number, line, needed, total = 0, rows = self.last.rows
        if self.memory is None:
            self.last.registers = <char**>zeroed(1 + len(self.registers), sizeof(char*))
            self.last.attentions = <ts_attention_job*>zeroed(
                self.attentions, sizeof(ts_attention_job))
            self.last.states = <ts_array*>zeroed(len(self.state_shapes), sizeof(ts_array))
        for name, (number, line) in self.registers.items():
            total += (rows * line + 63) // 64 * 64 * (name not in given)
        if self.memory is None or len(self.memory) < total + 64:
            self.memory = np.zeros(total + 64, np.uint8)
        cdef unsigned char[::1] memory = self.memory
        cdef char* free = <char*>((<size_t>&memory[0] + 63) // 64 * 64)
        for name, (number, line) in self.registers.items():
            if (tensor := given.get(name)) is None:
                self.last.registers[number] = free
                free += (rows * line + 63) // 64 * 64
                continue
            needed = rows if number <= self.early_registers else self.last.scored_count
            if not needed:
                continue
            require(describe_any(tensor, &v), "a register that is not an array on the CPU")
            require(
                count_rows(&v) >= needed and v.shape[v.ndim - 1] * v.itemsize == line,
                "a register of the wrong size")
            self.last.registers[number] = v.data
        return 0

    cdef int read_caches(self, list caches) except -1:
        cdef ts_attention_job* jobs = <ts_attention_job*>self.last.attentions
        cdef ts_attention_job* job
        cdef ts_attention_job* before = NULL
        cdef const ts_step* step
        cdef int64_t at
        cdef bint is_read
        require(len(caches) == self.attentions, "not one cache for each attention")
        for at in range(self.count):
            step = &self.steps[at]
            if step.kind != TS_ATTEND:
                continue
            job, (keys, values, layout) = &jobs[step.index], caches[step.index]
            # Reading a layout takes longer than reading a cache, and most layers share theirs.
            is_read = before != NULL and layout is caches[step.index - 1][2]
            if is_read:
                job[0] = before[0]
            else:
                memset(job, 0, sizeof(ts_attention_job))
            job.rows = job.span = self.last.rows
            job.heads = step.operands[0].heads
            require(
                read_cache(job, keys, values, step.result.array.dtype)
                and (
                    job.requests == before.requests and job.slots == before.slots if is_read
                    else read_layout(job, layout)
                )
                and job.kv_heads == step.operands[1].heads
                and job.key_dim == job.value_dim == step.result.size,
                "a cache or a layout that does not fit")
            before = job
        return 0

    cdef int read_states(self, states, trees) except -1:
        cdef ts_pass* job = &self.last
        cdef ts_array* arrays = <ts_array*>job.states
        cdef View v
        cdef int64_t at, axis
        require(len(states) == len(self.state_shapes), "not one state for each recurrent step")
        if not states:
            return 0
        starts, parents = trees
        job.requests, job.width = parents.shape
        job.starts = int64_data(starts, job.requests + 1)
        job.parents = int64_data(parents, job.requests * job.width)
        require(job.starts != NULL and job.parents != NULL, "trees that are not integers")
        require(job.starts[0] == 0 and job.starts[job.requests] <= job.rows, "too many rows")
        for at in range(job.requests):
            require(0 <= job.starts[at + 1] - job.starts[at] <= job.width, "too many rows")
        for at in range(len(states)):
            require(
                describe(states[at], &v) and v.dtype == TS_FLOAT32 and count_rows(&v) > 0
                and shape_of(&v) == (job.requests, *self.state_shapes[at]),
                "a recurrent state of the wrong size")
            arrays[at].data, arrays[at].dtype = v.data, v.dtype
            for axis in range(v.ndim - 1):
                arrays[at].strides[axis] = v.strides[axis]
        return 0


cdef inline void prefetch_fields(void* tensor) noexcept:
    """A tensor's first word points to its fields. If that changes, a prefetch does no harm."""
    cdef size_t offset, fields = (<size_t*>(<char*>tensor + sizeof(PyObject)))[0]
    for offset in range(0, 256, 64):
        prefetch(<void*>(fields + offset))


cdef bint same_shape(Value x, Value y) noexcept:
    return x.held.heads == y.held.heads and x.held.size == y.held.size


cdef const int64_t* indices(array, int64_t count, int64_t limit) except NULL:
    cdef const int64_t* found = int64_data(array, count)
    cdef int64_t at
    require(found != NULL, "indices that are not contiguous int64")
    for at in range(count):
        if not 0 <= found[at] < limit:
            raise IndexError(f"index {found[at]} is out of range for {limit} rows")
    return found


cdef void* resized(void* memory, size_t size) except NULL:
    if (memory := PyMem_Realloc(memory, size)) == NULL:
        raise MemoryError
    return memory


cdef void* zeroed(size_t count, size_t size) except NULL:
    cdef void* memory = PyMem_Calloc(count + 1, size)
    if memory == NULL:
        raise MemoryError
    return memory
