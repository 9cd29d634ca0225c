"""What the target model needs besides tokens: positions and attention masks."""

from libc.stdint cimport INT64_MAX, int64_t

from treespec.core._arrays cimport (
    HOST,
    View,
    dtype_code,
    dtype_of,
    indexed,
    name_of,
    null_array,
    view_any,
)
from treespec.core._block cimport check_outside
from treespec.core._checks cimport (
    ABSENT,
    MAX_POSITION,
    Extent,
    batch_of,
    check_apart,
    check_extent,
    integer_per_request,
    result_array,
    span_of,
    span_of_value,
    whole_number,
)
from treespec.core._jobs cimport (
    TS_BOOL,
    TS_FLOAT16,
    TS_INT32,
    TS_INT64,
    TS_OTHER,
    threads_for,
    ts_add,
    ts_array,
    ts_ceil_div,
    ts_integer,
    ts_mask_job,
    ts_release_gil,
    ts_restore_gil,
    ts_rows_job,
    ts_set_int64,
)
from treespec.core._launch cimport any_torch, launch, queue_for
from treespec.core._tree cimport DEPTHS, Tree, as_tree, extent_of, tree_fields
from treespec.cuda._driver cimport Kernel

cdef Kernel POSITION_IDS = Kernel("masks.position_ids")
cdef Kernel BIT_MASK = Kernel("masks.bit_mask")
cdef Kernel ATTENTION_MASK = Kernel("masks.attention_mask")


cdef enum:
    MASK_BLOCKS = 2048  # on CUDA, long rows are split until there are about this many blocks
    TILE_BYTES = 8192
    THREAD_BYTES = 512


cdef extern from "treespec/detail/masks.h" nogil:
    void ts_write_bit_mask(ts_rows_job job)
    void ts_set_mask_dtype(ts_mask_job* job, int64_t dtype)
    void ts_write_attention_mask(ts_mask_job job, int64_t request)


def position_ids(tree, position=0, *, out=None):
    """``position + tree.depths``, where `position` is the root's position in the text."""
    cdef Tree checked = as_tree(tree, "tree")
    cdef View v
    cdef ts_rows_job job
    owner = integer_per_request(
        position, "position", checked.device, checked.batch, MAX_POSITION, &job.position)
    result = result_array(out, "out", checked.place, extent_of(checked), TS_INT64, &v)
    check_outside(checked, span_of(&v), "tree")
    check_apart(span_of(&v), span_of_value(&job.position, checked.requests), "position")
    job.out = indexed(&v, checked.batch)
    if checked.device == HOST:
        state = ts_release_gil(checked.requests * checked.width)
        write_positions(checked, job)
        ts_restore_gil(state)
    else:
        job.tree = tree_fields(checked)
        launch(POSITION_IDS, queue_for(checked, any_torch(owner, result)),
               ts_ceil_div(checked.requests * checked.width, 256), 256, &job, sizeof(job))
    return checked.place.export(result) if out is None else out


def bit_mask(tree, *, out=None):
    """Which rows each row sees, as int32 ``[..., N, ceil(N / 32)]``, low bit first.

    >>> bit_mask(Tree([5, 10, 20, 11, 21], [0, 0, 1, 0, 1])).ravel().tolist()
    [1, 3, 7, 9, 19]
    """
    cdef Tree checked = as_tree(tree, "tree")
    cdef View v
    cdef Extent extent = extent_of(checked, ts_ceil_div(checked.width, 32))
    result = result_array(out, "out", checked.place, extent, TS_INT32, &v)
    check_outside(checked, span_of(&v), "tree")
    write_bit_mask(checked, indexed(&v, checked.batch), any_torch(result))
    return checked.place.export(result) if out is None else out


cdef int write_bit_mask(Tree tree, ts_array out, bint with_torch) except -1:
    """Writes ``ceil(N / 32)`` words per row. If `out` is under 32 bits, it gets their low bits."""
    cdef ts_rows_job job
    job.out, job.tree = out, tree_fields(tree)
    if tree.device == HOST:
        state = ts_release_gil(tree.requests * tree.width * ts_ceil_div(tree.width, 32))
        ts_write_bit_mask(job)
        ts_restore_gil(state)
    else:
        launch(BIT_MASK, queue_for(tree, with_torch), ts_ceil_div(tree.requests * tree.width, 8),
               8 * 32, &job, sizeof(job))
    return 0


def attention_mask(
    tree, past=0, *, length=None, dtype=None, padding_mask=None, window=None, out=None
):
    """Which cache slots each row sees: the `past` slots, its ancestors and itself.

    The result is ``[..., N, past + N]``. With `length` it is ``[..., N, length]``, and `past` may
    then differ by request and be on the device. The mask is boolean, and True where visible. For a
    float `dtype` it is additive: 0 where visible, and that type's finite minimum where hidden.
    `padding_mask` is nonzero at the cached slots that are visible. With a `window`, a row sees only
    the keys that are fewer than `window` positions behind it.

    >>> attention_mask(Tree([5, 10, 11], [0, 0, 0]), past=2).astype(int).tolist()
    [[1, 1, 1, 0, 0], [1, 1, 1, 1, 0], [1, 1, 1, 0, 1]]
    """
    cdef Tree checked = as_tree(tree, "tree")
    cdef View v, padding
    cdef ts_mask_job job
    past_owner = integer_per_request(
        past, "past", checked.device, checked.batch, MAX_POSITION, &job.past)
    cdef int64_t cached = count_columns(checked, length, &job)
    job.window = INT64_MAX if window is None else whole_number(window, "window", 1, INT64_MAX)
    padding_owner, job.padding = None, null_array()
    if padding_mask is not None:
        padding_owner = view_padding(checked, padding_mask, cached, length is None, &padding, &job)

    cdef int code = mask_dtype(dtype, out)
    result = result_array(out, "out", checked.place, extent_of(checked, job.columns), code, &v)
    check_outside(checked, span_of(&v), "tree")
    check_apart(span_of(&v), span_of_value(&job.past, checked.requests), "past")
    if padding_mask is not None:
        check_apart(span_of(&v), span_of(&padding), "padding_mask")
    job.out, job.tree = indexed(&v, checked.batch), tree_fields(checked)
    ts_set_mask_dtype(&job, code)

    cdef int64_t request, thread_bytes, rows = checked.requests * checked.width
    if checked.device == HOST:
        state = ts_release_gil(rows * job.columns / 8)
        for request in range(checked.requests):
            ts_write_attention_mask(job, request)
        ts_restore_gil(state)
    elif rows:
        job.tiles = min(ts_ceil_div(MASK_BLOCKS, rows),
                        ts_ceil_div(job.columns * job.itemsize, TILE_BYTES))
        # With enough blocks to fill the card, a thread writes more, so that its set-up pays.
        thread_bytes = THREAD_BYTES if rows >= MASK_BLOCKS else 16
        launch(ATTENTION_MASK, queue_for(checked, any_torch(past_owner, padding_owner, result)),
               rows * job.tiles, threads_for(job.columns * job.itemsize // thread_bytes, 256),
               &job, sizeof(job))
    return checked.place.export(result, name_of(code)) if out is None else out


cdef int64_t count_columns(Tree tree, length, ts_mask_job* job) except -1:
    """Sets job.columns, and returns the greatest `past` that the host can read."""
    cdef int64_t request, cached = job.past.integer if job.past.data == NULL else 0
    if job.past.data and tree.device == HOST:
        for request in range(tree.requests):
            cached = max(cached, ts_integer(&job.past, request))
    if length is None and job.past.data:
        raise ValueError("past must be one integer unless length is given, got an array")
    job.columns = cached + tree.width
    if length is not None:
        job.columns = whole_number(length, "length", 1, MAX_POSITION)
    if job.columns < cached + tree.width:
        raise ValueError(
            f"length must be at least past + N = {cached} + {tree.width}, got {job.columns}")
    return cached


cdef object view_padding(Tree tree, mask, int64_t cached, bint exact, View* v, ts_mask_job* job):
    owner = view_any(mask, "padding_mask", v)
    if v.dtype == TS_OTHER:
        raise TypeError(f"padding_mask must be booleans or numbers, got {dtype_of(owner, v)}")
    batch_of(v, "padding_mask", 1, "past")
    job.padding_columns = cached if exact else min(max(cached, v.shape[v.ndim - 1]), job.columns)
    check_extent(v, "padding_mask", Extent(tree.device, tree.batch, job.padding_columns, ABSENT))
    job.padding = indexed(v, tree.batch)
    return owner


cdef int mask_dtype(dtype, out) except -1:
    """Returns the code of `dtype`, or else of `out`'s dtype."""
    cdef View v
    cdef int code = TS_BOOL
    if dtype is not None:
        code = dtype_code(dtype)
    elif out is not None:
        view_any(out, "out", &v)
        code = v.dtype if TS_FLOAT16 <= v.dtype <= TS_BOOL else TS_BOOL
    if not TS_FLOAT16 <= code <= TS_BOOL:
        raise TypeError(f"dtype must be bool, float16, bfloat16, float32 or float64, got {dtype}")
    return code


cdef inline void write_positions(Tree tree, ts_rows_job job) noexcept nogil:
    cdef int64_t request, row, position
    cdef const int64_t* depths
    for request in range(tree.requests):
        position, depths = ts_integer(&job.position, request), &tree.planes[DEPTHS, request, 0]
        for row in range(tree.width):
            ts_set_int64(&job.out, request, row, 0, ts_add(position, depths[row]))
