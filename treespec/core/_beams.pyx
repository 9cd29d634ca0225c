"""Merging beams into prefix trees."""

from libc.stdint cimport int32_t, int64_t
from libc.stdlib cimport free, malloc

from treespec.capi cimport TREESPEC_ROW_LIMIT
from treespec.core._arrays cimport (
    HOST,
    View,
    indexed,
    null_array,
    place_of,
    requests_in,
    shape_of,
    view_integers,
)
from treespec.core._block cimport check_outside
from treespec.core._checks cimport (
    ABSENT,
    Extent,
    Span,
    bad_entry,
    batch_of,
    check_apart,
    check_extent,
    check_range,
    check_width,
    integer_per_request,
    result_array,
    span_of,
    span_of_value,
    whole_number,
)
from treespec.core._jobs cimport (
    TS_INT64,
    TS_MAX_TOKEN,
    threads_for,
    ts_beams_job,
    ts_release_gil,
    ts_restore_gil,
)
from treespec.core._launch cimport any_torch, launch, queue_at, queue_for
from treespec.core._tree cimport Tree, result_tree, split_out, tree_fields
from treespec.cuda._driver cimport Kernel

from treespec.core._results import PackedBeams

cdef Kernel PREFIX_TREE = Kernel("beams.prefix_tree")
cdef Kernel PACK_BEAMS = Kernel("beams.pack_beams")


cdef extern from "treespec/detail/beams.h" nogil:
    ctypedef struct ts_trie:
        pass

    int64_t TS_TRIE_WORDS(int64_t beam_count)
    ts_trie ts_trie_in(int32_t* scratch, int64_t beam_count)
    bint ts_beam_tokens_valid(ts_beams_job job, int64_t requests, int64_t* fault)
    int64_t ts_find_forks(ts_beams_job job, int64_t request, ts_trie trie)
    void ts_write_prefix_tree(ts_beams_job job, int64_t request, ts_trie trie)
    void ts_write_packed_tree(ts_beams_job job, int64_t request, ts_trie trie)


cdef enum:
    STACK_WORDS = 8192  # a larger trie is on the heap


cdef enum Output:
    NOTHING, FIRST_BEAMS, PACKED_TREE


def prefix_tree(beams, *, out=None):
    """For each token of `beams`, the index of the first beam that matches up to that token.

    `beams` and the result are both ``[..., W, L]``.

    >>> mars = [[101, 102, 103, 104], [101, 102, 203, 204], [101, 102, 303, 104]]
    >>> prefix_tree(mars).tolist()
    [[0, 0, 0, 0], [0, 0, 1, 1], [0, 0, 2, 2]]
    """
    cdef View v, written
    cdef ts_beams_job job
    owner = view_integers(beams, "beams", &v)
    cdef Extent extent = read_beams(&v, &job)
    place = place_of(beams, &v)
    result = result_array(out, "out", place, extent, TS_INT64, &written)
    check_apart(span_of(&written), span_of(&v), "beams")
    job.out = indexed(&written, extent.batch)
    if v.device == HOST:
        run_on_host(&job, extent.batch, FIRST_BEAMS)
    else:
        launch(PREFIX_TREE, queue_at(place, v.device, any_torch(owner, result)),
               requests_in(extent.batch), threads_for(job.beam_count, 1024), &job, sizeof(job))
    return place.export(result) if out is None else out


def pack_beams(beams, root, *, lengths=None, width=None, out=None):
    """Merges `beams` into a prefix tree, and returns ``PackedBeams(tree, beam_rows)``.

    Row 0 is `root`. Each distinct prefix of `beams` then gets a row, in order of first occurrence.

    `beams` is ``[..., W, L]``, and tokens past `lengths`, ``[..., W]``, are ignored. The tree has
    ``1 + W * L`` rows unless `width` or `out` says otherwise; nodes that do not fit are dropped.
    ``width="fit"`` trims to the largest tree in the batch, and on CUDA waits for the device.

    >>> mars = [[101, 102, 103, 104], [101, 102, 203, 204], [101, 102, 303, 104]]
    >>> tree, beam_rows = pack_beams(mars, root=7, width="fit")
    >>> tree.tokens.tolist()
    [7, 101, 102, 103, 104, 203, 204, 303, 104]
    >>> beam_rows.tolist()
    [[1, 2, 3, 4], [1, 2, 5, 6], [1, 2, 7, 8]]
    """
    cdef View v, length_view, written
    cdef ts_beams_job job
    cdef int64_t rows
    beam_owner = view_integers(beams, "beams", &v)
    cdef Extent extent = read_beams(&v, &job)
    root_owner = integer_per_request(root, "root", v.device, extent.batch, TS_MAX_TOKEN, &job.root)
    length_owner = None
    if lengths is not None:
        length_owner = view_integers(lengths, "lengths", &length_view)
        check_extent(&length_view, "lengths", Extent(v.device, extent.batch, extent.rows, ABSENT))
        check_range(&length_view, "lengths", extent.batch, 0, job.beam_length, "a length")
        job.lengths = indexed(&length_view, extent.batch)

    out_tree, out_rows = split_out(out, "PackedBeams")
    if width is None and out is not None:
        rows = (<Tree>out_tree).width
    elif width is None:
        rows = check_width(1 + job.beam_count * job.beam_length, "beams")
    elif not isinstance(width, str):
        rows = whole_number(width, "width", 1, TREESPEC_ROW_LIMIT)
    elif width != "fit" or out is not None:
        raise ValueError(f'width must be a number or, without out, "fit"; got {width!r}')
    elif v.device == HOST:
        rows = check_width(run_on_host(&job, extent.batch, NOTHING), "beams")
    else:
        whole = <Tree>pack_beams(beams, root, lengths=lengths).tree
        rows = whole.place.download(whole.storage)[-whole.requests:].max(initial=1)

    place = place_of(beams, &v)
    cdef Tree tree = result_tree(
        out_tree, "out.tree", place, Extent(v.device, extent.batch, rows, ABSENT))
    beam_rows = result_array(out_rows, "out.beam_rows", place, extent, TS_INT64, &written)
    check_outside(tree, span_of(&written), "its own beam_rows")
    check_both_outside(tree, &written, span_of(&v), "beams")
    check_both_outside(tree, &written, span_of_value(&job.root, tree.requests), "root")
    if lengths is not None:
        check_both_outside(tree, &written, span_of(&length_view), "lengths")
    job.out, job.tree = indexed(&written, extent.batch), tree_fields(tree)
    if v.device == HOST:
        run_on_host(&job, extent.batch, PACKED_TREE)
    else:
        with_torch = any_torch(beam_owner, root_owner, length_owner, beam_rows)
        launch(PACK_BEAMS, queue_for(tree, with_torch), tree.requests,
               threads_for(job.beam_count * job.beam_length, 1024), &job, sizeof(job))
    return PackedBeams(tree, place.export(beam_rows)) if out is None else out


cdef int check_both_outside(Tree tree, const View* rows, Span argument, str name) except -1:
    check_outside(tree, argument, name)
    return check_apart(span_of(rows), argument, name)


cdef Extent read_beams(const View* v, ts_beams_job* job) except *:
    cdef int64_t batch = batch_of(v, "beams", 2, "W, L")
    cdef int64_t count = v.shape[v.ndim - 2], length = v.shape[v.ndim - 1]
    if max(count, length) > TREESPEC_ROW_LIMIT or count * length > TREESPEC_ROW_LIMIT:
        raise ValueError(
            f"beams may hold at most {TREESPEC_ROW_LIMIT} tokens per request, "
            f"got shape {shape_of(v)}")
    job.beams, job.lengths = indexed(v, batch), null_array()
    job.beam_count, job.beam_length = count, length
    return Extent(v.device, batch, count, length)


cdef int64_t run_on_host(const ts_beams_job* job, int64_t batch, Output output) except -1:
    """Builds each request's trie, and returns the most rows that any request needs."""
    cdef int32_t on_stack[STACK_WORDS]
    cdef int32_t* scratch = on_stack
    cdef int64_t request, widest = 1, requests = requests_in(batch)
    cdef int64_t fault[3]
    if TS_TRIE_WORDS(job.beam_count) > STACK_WORDS:
        scratch = <int32_t*>malloc(TS_TRIE_WORDS(job.beam_count) * sizeof(int32_t))
        if scratch == NULL:
            raise MemoryError()
    cdef ts_trie trie = ts_trie_in(scratch, job.beam_count)

    state = ts_release_gil(<double>requests * job.beam_count * job.beam_length)
    cdef bint valid = ts_beam_tokens_valid(job[0], requests, fault)
    for request in range(requests if valid else 0):
        widest = max(widest, ts_find_forks(job[0], request, trie))
        if output == PACKED_TREE:
            ts_write_packed_tree(job[0], request, trie)
        elif output == FIRST_BEAMS:
            ts_write_prefix_tree(job[0], request, trie)
    ts_restore_gil(state)

    if scratch != on_stack:
        free(scratch)
    if not valid:
        bad_entry(&job.beams, "beams", batch, fault[0], fault[1], fault[2],
                  f"a token in 0..{TS_MAX_TOKEN}")
    return widest
