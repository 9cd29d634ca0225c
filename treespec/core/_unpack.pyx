"""Gathering per-row values back into beams, or along the accepted path."""

from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset

from treespec.core._accepted cimport Accepted, accepted_fields, as_accepted
from treespec.core._arrays cimport (
    HOST,
    UNBATCHED,
    View,
    dtype_of,
    indexed,
    null_array,
    new_array,
    place_of,
    requests_in,
    shape_of,
    view_any,
    view_integers,
)
from treespec.core._block cimport check_outside
from treespec.core._checks cimport (
    batch_of,
    check_apart,
    check_device,
    check_range,
    span_of,
    take_for_writing,
)
from treespec.core._jobs cimport (
    TS_INT64,
    TS_OTHER,
    ts_address,
    ts_in_range,
    ts_ceil_div,
    ts_get,
    ts_release_gil,
    ts_restore_gil,
    ts_unpack_job,
)
from treespec.core._launch cimport any_torch, launch, queue_at
from treespec.core._slabs cimport clear_slab, copy_slab, describe_slab, slab_units
from treespec.cuda._driver cimport Kernel

from treespec.core._places import Foreign

cdef Kernel UNPACK = Kernel("unpack.unpack")


def unpack(values, beam_rows, *, out=None):
    """Gives each beam token its row of `values`: ``[..., N, *rest]`` to ``[..., W, L, *rest]``.

    >>> unpack([0.5, 1.5, 2.5, 3.5], [[1, 2], [1, 3]]).tolist()
    [[1.5, 2.5], [1.5, 3.5]]
    """
    cdef View v, rows, written
    cdef ts_unpack_job job
    owner = view_any(values, "values", &v)
    row_owner = view_integers(beam_rows, "beam_rows", &rows)
    check_device(&rows, "beam_rows", v.device)
    cdef int64_t batch = batch_of(&rows, "beam_rows", 2, "W, L")
    cdef int first = batch != UNBATCHED
    if v.ndim <= first or (first and v.shape[0] != batch):
        leading = f"{batch}, N" if first else "N"
        raise ValueError(f"values must have shape ({leading}, ...), got {shape_of(&v)}")

    place = place_of(values, &v)
    shape = shape_of(&rows) + shape_of(&v)[first + 1:]
    if out is None:
        dtype = result_dtype(place, values, owner, &v)
        result = new_array(place, shape, dtype, &written)
    else:
        result = view_out(out, owner, &v, shape, &written)
        check_apart(span_of(&written), span_of(&rows), "beam_rows")
    check_range(&rows, "beam_rows", batch, 0, v.shape[first] - 1, "a row")

    job.rows, job.clears = indexed(&rows, batch), False
    job.beam_count, job.beam_length = rows.shape[first], rows.shape[first + 1]
    run(&job, &v, &written, batch, place, any_torch(owner, row_owner, result))
    return place.export(result, dtype) if out is None else out


def gather_path(values, accepted, *, out=None):
    """Gathers `values`, ``[..., N, *rest]``, at the accepted rows, with zeros after the path's end.

    >>> gather_path([0.5, 1.5, 2.5], Accepted([0, 2, -1], [7, 8, -1], 2)).tolist()
    [0.5, 2.5, 0.0]
    """
    cdef Accepted path = as_accepted(accepted, "accepted")
    cdef View v, written
    cdef ts_unpack_job job
    cdef int first = path.batch != UNBATCHED
    owner = view_any(values, "values", &v)
    check_device(&v, "values", path.device)
    if v.ndim <= first or v.shape[first] != path.width or (first and v.shape[0] != path.batch):
        leading = f"{path.batch}, {path.width}" if first else path.width
        raise ValueError(f"values must have shape ({leading}, ...), got {shape_of(&v)}")
    place = place_of(values, &v)
    if out is None:
        dtype = result_dtype(place, values, owner, &v)
        result = new_array(place, shape_of(&v), dtype, &written)
    else:
        result = view_out(out, owner, &v, shape_of(&v), &written)
        check_outside(path, span_of(&written), "accepted")

    # To reuse unpack's loop, treat the path as N beams of one token each.
    job.rows, job.clears = null_array(), True
    job.rows.data, job.rows.dtype = <char*>accepted_fields(path).rows, TS_INT64
    job.rows.strides[0], job.rows.strides[1] = 8 * path.width, 8
    job.beam_count, job.beam_length = path.width, 1
    run(&job, &v, &written, path.batch, place, any_torch(owner, path.storage, result))
    return place.export(result, dtype) if out is None else out


cdef object result_dtype(place, values, owner, const View* v):
    # The owner of another library's array is a capsule, which has no name for an unusual dtype.
    if v.dtype == TS_OTHER and isinstance(place, Foreign):
        return values.dtype
    return dtype_of(owner, v)


cdef int run(
    ts_unpack_job* job, const View* v, const View* written, int64_t batch, place, bint with_torch
) except -1:
    cdef int first = batch != UNBATCHED
    job.values, job.out = indexed(v, batch), indexed(written, batch)
    job.requests, job.width = requests_in(batch), v.shape[first]
    describe_slab(&job.slab, v, written, 3 if first else 1)
    cdef int64_t units = job.requests * job.beam_count * job.beam_length * slab_units(&job.slab)
    if v.device == HOST:
        state = ts_release_gil(units)
        word = job.slab.run_bytes if job.slab.runs == 1 else 0
        if word == 2:
            gather(job[0], 2)
        elif word == 4:
            gather(job[0], 4)
        elif word == 8:
            gather(job[0], 8)
        else:
            gather(job[0], 0)
        ts_restore_gil(state)
    else:
        launch(UNPACK, queue_at(place, v.device, with_torch), ts_ceil_div(units, 256), 256,
               job, sizeof(job[0]))
    return 0


cdef object view_out(out, values, const View* source, tuple shape, View* v):
    if isinstance(out, (list, tuple, range)):
        raise TypeError(f"out must be an array, got {type(out).__name__}")
    owner = view_any(out, "out", v)
    if v.dtype != source.dtype or v.itemsize != source.itemsize or (
        v.dtype == TS_OTHER and dtype_of(owner, v) != dtype_of(values, source)
    ):
        raise TypeError(f"out must be {dtype_of(values, source)}, got {dtype_of(owner, v)}")
    check_device(v, "out", source.device)
    if shape_of(v) != shape:
        raise ValueError(f"out must have shape {shape}, got {shape_of(v)}")
    take_for_writing(owner, v, "out")
    check_apart(span_of(v), span_of(source), "values")
    return owner


cdef inline void gather(ts_unpack_job job, size_t word) noexcept nogil:
    """Copies the selected rows of job.values into job.out.

    If each row is 2, 4 or 8 contiguous bytes, callers pass that size as a constant `word`, so that
    the compiler inlines the memcpy. Otherwise `word` is 0.
    """
    cdef int64_t request, beam, depth, row
    cdef char* target
    for request in range(job.requests):
        for beam in range(job.beam_count):
            for depth in range(job.beam_length):
                row = ts_get(&job.rows, request, beam, depth)
                target = ts_address(&job.out, request, beam, depth)
                if ts_in_range(row, job.width):
                    if word:
                        memcpy(target, ts_address(&job.values, request, row, 0), word)
                    else:
                        copy_slab(&job.slab, target, ts_address(&job.values, request, row, 0))
                elif job.clears and word:
                    memset(target, 0, word)
                elif job.clears:
                    clear_slab(&job.slab, target)
