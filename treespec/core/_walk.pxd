# What the accept rules share: their checks, and a host walk that writes nothing if it fails.

from libc.stdint cimport int64_t

from treespec.capi cimport treespec_next_token, treespec_walk
from treespec.core._accepted cimport (
    EMITTED,
    ROWS,
    Accepted,
    accepted_fields,
    as_accepted,
    new_accepted,
)
from treespec.core._arrays cimport UNBATCHED, View, indexed, shape_of, view_floats
from treespec.core._block cimport check_outside, scratch_of, take_as_out
from treespec.core._checks cimport check_device, span_of
from treespec.core._jobs cimport TS_MAX_TOKEN, ts_accept_job, ts_release_gil, ts_restore_gil
from treespec.core._tree cimport PARENTS, TOKENS, Tree, extent_of, tree_fields


cdef enum:
    STACK_STAGING = 1024  # words; a small result then needs no scratch array


# The context of a treespec_next_token.
cdef struct Visitor:
    const void* job
    int64_t request


# Where a walk ended. A negative token is an error code: the walk failed at that row.
cdef struct Stop:
    int64_t request, row, token


# Writes one request's rows and tokens, and returns their count.
ctypedef int64_t (*Rule)(
    Tree tree, Visitor* visitor, int64_t* rows, int64_t* emitted) noexcept nogil


cdef inline Accepted prepare(Tree tree, const View* target, str name, out, ts_accept_job* job):
    cdef Accepted accepted = new_accepted(tree) if out is None else as_accepted(out, "out")
    take_as_out(accepted, "out", extent_of(tree))
    check_outside(accepted, span_of(target), name)
    job.tree, job.out = tree_fields(tree), accepted_fields(accepted)
    job.target = indexed(target, tree.batch)
    job.vocabulary = target.shape[target.ndim - 1]
    job.parts = 0
    return accepted


cdef inline void unflatten(Tree tree, View* v, int axes) noexcept:
    """Splits a leading axis of B * N rows into [B, N], if `v` has that flat layout.

    Engines often keep all requests' rows on one axis. `axes` is the ndim of the flat layout.
    """
    cdef int axis
    if tree.batch == UNBATCHED or v.ndim != axes or v.shape[0] != tree.batch * tree.width:
        return
    for axis in reversed(range(axes)):
        v.shape[axis + 1], v.strides[axis + 1] = v.shape[axis], v.strides[axis]
    v.ndim, v.shape[0], v.shape[1] = axes + 1, tree.batch, tree.width
    v.strides[0] *= tree.width


cdef inline object view_logits(Tree tree, logits, View* v):
    cdef int first = tree.batch != UNBATCHED
    owner = view_floats(logits, "logits", v)
    check_device(v, "logits", tree.device)
    unflatten(tree, v, 2)
    if (
        v.ndim != first + 2
        or (first and v.shape[0] != tree.batch)
        or v.shape[first] != tree.width
        or not 1 <= v.shape[first + 1] <= TS_MAX_TOKEN + 1
    ):
        rows = f"{tree.batch}, {tree.width}" if first else tree.width
        flat = f" or ({tree.batch * tree.width}, vocabulary)" * first
        raise ValueError(f"logits must have shape ({rows}, vocabulary){flat}, got {shape_of(v)}")
    return owner


cdef inline int64_t walk(
    Tree tree, treespec_next_token next_token, Visitor* visitor, int64_t* rows, int64_t* emitted
) noexcept nogil:
    return treespec_walk(
        &tree.planes[TOKENS, visitor.request, 0], &tree.planes[PARENTS, visitor.request, 0],
        tree.width, next_token, visitor, rows, emitted)


cdef inline int64_t staging_words(Tree tree) noexcept nogil:
    return tree.requests * (2 * tree.width + 1)


cdef inline Stop run_rule(
    Tree tree, Accepted out, Rule rule, const void* job, int64_t row_work
) except *:
    """Walks every request into scratch memory, and copies to `out` only if all succeed."""
    cdef int64_t width = tree.width, words = staging_words(tree), request, count, i
    cdef int64_t on_stack[STACK_STAGING]
    cdef int64_t* staged = &on_stack[0] if words <= STACK_STAGING else scratch_of(out, words)
    cdef int64_t* path
    cdef int64_t* rows
    cdef int64_t* emitted
    cdef Visitor visitor = Visitor(job, 0)
    cdef Stop stop = Stop(0, 0, 0)
    cdef void* state = ts_release_gil(<double>tree.requests * (width + row_work))
    for request in range(tree.requests):
        path, visitor.request = staged + request * (2 * width + 1), request
        path[2 * width] = count = rule(tree, &visitor, path, path + width)
        stop = Stop(request, path[count - 1], path[width + count - 1])
        if stop.token < 0:
            break
    for request in range(tree.requests if stop.token >= 0 else 0):
        path = staged + request * (2 * width + 1)
        rows, emitted = &out.planes[ROWS, request, 0], &out.planes[EMITTED, request, 0]
        out.totals[request] = count = path[2 * width]
        for i in range(width):
            rows[i] = path[i] if i < count else -1
            emitted[i] = path[width + i] if i < count else -1
    ts_restore_gil(state)
    return stop
