"""KV cache compaction: moving the accepted rows into consecutive slots."""

from libc.stdint cimport INT64_MAX, int64_t, uint64_t, uintptr_t
from libc.stdlib cimport free, malloc, qsort
from libc.string cimport memcmp, memcpy, memset

from treespec.core._accepted cimport ROWS, Accepted, accepted_fields, as_accepted
from treespec.core._arrays cimport (
    HOST,
    UNBATCHED,
    View,
    indexed,
    null_array,
    shape_of,
    view_integers,
    view_stored,
)
from treespec.core._block cimport overlaps_block
from treespec.core._checks cimport (
    ABSENT,
    MAX_POSITION,
    Span,
    bad_entry,
    check_device,
    check_extent,
    entry_name,
    integer_per_request,
    overlap,
    span_of,
    span_of_value,
    take_for_writing,
    whole_number,
)
from treespec.core._jobs cimport (
    TS_CACHE_LAYOUTS,
    TS_FEW_ARRAYS,
    TS_MANY_ARRAYS,
    TS_MAX_DIMS,
    ts_in_range,
    ts_cache_array,
    ts_cache_layout,
    ts_ceil_div,
    ts_compact_job,
    ts_release_gil,
    ts_restore_gil,
    ts_slot_of,
    ts_slot_offset,
)
from treespec.core._launch cimport Queue, any_torch, launch, any_torch_in, queue_for
from treespec.core._slabs cimport copy_slab, describe_slab, slab_units
from treespec.core._tree cimport extent_of
from treespec.cuda._driver cimport Kernel

import warnings

from treespec.core._overlaps import dummy_array, share_elements

cdef Kernel COMPACT = Kernel("kv.compact")
cdef Kernel COMPACT_MANY = Kernel("kv_many.compact")


cdef extern from *:
    const uint64_t GOLDEN "0x9E3779B97F4A7C15ull"  # spreads the bits of a hash


cdef enum:
    STACK_ARRAYS = 192  # more arrays than this are described on the heap
    NO_AXIS = -100
    KNOWN_SETS = 61


# Where a cache has its slots, pages and requests, as the caller numbers them, or NO_AXIS.
cdef struct Axes:
    int slot, page, batch
    bint guessed  # whether the caller left the batch axis to the default


cdef struct Cache:
    char* data  # null for an array that has nothing to move
    Span span
    ts_cache_layout layout


cdef struct IndexedSpan:
    Span span
    int64_t index


# Hashes of recent sets of arrays that passed check_disjoint. An engine passes the same arrays at
# every step, so that check seldom has to run again.
cdef uint64_t known_disjoint[KNOWN_SETS]


# The compaction kernels' parameter. kv.cu takes only the first TS_FEW_ARRAYS arrays, and
# kv_many.cu takes them all.
cdef struct Parameters:
    ts_compact_job job
    ts_cache_array arrays[TS_MANY_ARRAYS]


def compact_kv(cache, accepted, past, *, axis=-2, batch_axis=None):
    """Moves slot ``past + rows[i]`` to slot ``past + i``, in place, for each accepted row.

    `cache` is an array of any dtype, or a (nested) sequence of them, with its slots along `axis`.
    Afterwards it holds ``past + accepted.counts`` tokens.

    With a batched `accepted`, the requests lie along `batch_axis`: 1 for ``[layers, B, ...]``. By
    default that is axis 0. If another axis could be the batch too, a cache of more than four axes
    is refused, and any other gets a warning.
    """
    cdef Accepted checked = as_accepted(accepted, "accepted")
    cdef ts_compact_job job
    owner = integer_per_request(
        past, "past", checked.device, checked.batch, MAX_POSITION, &job.past)
    job.slots = null_array()
    cdef Axes axes = Axes(read_axis(axis), NO_AXIS, NO_AXIS, False)
    if checked.batch != UNBATCHED:
        axes.guessed = batch_axis is None
        axes.batch = 0 if axes.guessed else read_axis(batch_axis, "batch_axis")
    elif batch_axis is not None:
        raise ValueError(f"batch_axis must be None, as accepted has no batch, got {batch_axis!r}")
    compact(cache, checked, &job, axes, owner, span_of_value(&job.past, checked.requests))


def compact_paged_kv(cache, accepted, slots, *, axis=0):
    """Moves slot ``slots[rows[i]]`` to slot ``slots[i]``, in place, for each accepted row.

    `slots`, ``[..., N]``, gives each row's own slot along `axis`. For a cache in pages, `axis` is
    the pair (page, offset), and slot s is at ``divmod(s, page size)``.
    """
    cdef Accepted checked = as_accepted(accepted, "accepted")
    cdef ts_compact_job job
    cdef View v
    cdef int page_axis = NO_AXIS
    owner = view_integers(slots, "slots", &v)
    check_extent(&v, "slots", extent_of(checked))
    job.slots = indexed(&v, checked.batch)
    if isinstance(axis, (tuple, list)):
        if len(axis) != 2:
            raise ValueError(f"axis must be an integer or a pair (page, offset), got {axis}")
        page_axis, axis = read_axis(axis[0]), axis[1]
    cdef Axes axes = Axes(read_axis(axis), page_axis, NO_AXIS, False)
    compact(cache, checked, &job, axes, owner, span_of(&v))


cdef int read_axis(axis, str name="axis") except? -1:
    return whole_number(axis, name, -TS_MAX_DIMS, TS_MAX_DIMS - 1)


cdef int flatten(cache, list arrays, int depth) except -1:
    if not isinstance(cache, (list, tuple)):
        arrays.append(cache)
    elif depth == 4:
        raise TypeError("cache must be arrays, got lists nested more than 4 deep")
    else:
        for item in cache:
            flatten(item, arrays, depth + 1)
    return 0


cdef int compact(
    cache, Accepted accepted, ts_compact_job* job, Axes axes, index_owner, Span indices
) except -1:
    cdef Cache on_stack[STACK_ARRAYS]
    cdef View v
    cdef list owners = []
    flatten(cache, owners, 0)
    cdef int64_t index, count = len(owners), slots = INT64_MAX
    cdef uint64_t digest = 1 + TS_MAX_DIMS + axes.slot + 256 * axes.page + 65536 * axes.batch
    cdef bint may_warn = axes.guessed and accepted.batch > 1
    cdef Cache* caches = on_stack
    if count > STACK_ARRAYS:
        caches = <Cache*>malloc(count * sizeof(Cache))
    if caches == NULL:
        raise MemoryError()
    try:
        for index in range(count):
            try:
                if isinstance(owners[index], (int, float)):
                    raise TypeError("cache must be arrays, as a list cannot change in place")
                owners[index] = view_stored(owners[index], "cache", &v)
                take_for_writing(owners[index], &v, "cache")
                describe(&caches[index], &v, accepted, axes)
                if may_warn and warn_of_other_batch_axis(&v, axes):
                    may_warn = False
                span = caches[index].span
                if overlaps_block(accepted, span) or overlap(span, indices):
                    raise ValueError("cache must not share memory with the other arguments")
            except (TypeError, ValueError) as error:
                if count > 1:
                    error.args = (f"{error} (array {index} of {count})",)
                raise
            slots, digest = min(slots, caches[index].layout.slots), hash_layout(digest, &v)
        skip_duplicates(caches, count)
        if count > 1 and known_disjoint[digest % KNOWN_SETS] != digest:
            check_disjoint(caches, cache, count)
            known_disjoint[digest % KNOWN_SETS] = digest
        if accepted.device == HOST:
            check_slots(accepted, job, slots)
            move_on_host(accepted, job, caches, count)
        else:
            if job.slots.data == NULL and job.past.data == NULL and job.past.integer >= slots:
                raise ValueError(
                    f"past must be below the cache's {slots} slots, got {job.past.integer}")
            queue = queue_for(accepted, any_torch(index_owner) or any_torch_in(owners))
            move_on_device(accepted, job, caches, count, queue)
    finally:
        if caches != on_stack:
            free(caches)
    return 0


cdef int find_axis(const View* v, int axis, str name="axis") except -1:
    if not -v.ndim <= axis < v.ndim:
        raise ValueError(f"{name} must be an axis of a cache of shape {shape_of(v)}, got {axis}")
    return axis + v.ndim if axis < 0 else axis


cdef bint warn_of_other_batch_axis(const View* v, Axes axes) except -1:
    """Warns, and returns True, if an axis other than the first could hold the requests.

    Shapes cannot tell ``[B, heads, ...]`` from ``[layers, B, ...]`` when the two sizes are equal.
    The first is the usual layout, so only an array with more axes than its four is refused. No
    cache has its requests on the last axis.
    """
    cdef int other, slot_axis = find_axis(v, axes.slot)
    for other in range(1, v.ndim - 1):
        if other != slot_axis and v.shape[other] == v.shape[0]:
            doubt = (
                f"axis 0 of the cache may be the batch of {v.shape[0]}, but axis {other} has that "
                "size too: pass batch_axis to say which it is")
            if v.ndim > 4:
                raise ValueError(doubt)
            warnings.warn(doubt, RuntimeWarning)
            return True
    return False


cdef int describe(Cache* cache, const View* v, Accepted accepted, Axes axes) except -1:
    cdef ts_cache_layout* layout = &cache.layout
    check_device(v, "cache", accepted.device)
    cdef int page_axis, batch_axis, axis = find_axis(v, axes.slot)
    cdef unsigned int outer_axes = 1u << axis
    layout.slots = layout.page_size = v.shape[axis]
    layout.slot_stride, layout.page_stride, layout.request_stride = v.strides[axis], 0, 0
    if axes.page != NO_AXIS:
        page_axis = find_axis(v, axes.page)
        if page_axis == axis:
            raise ValueError(f"axis must name two different axes, got {axis} twice")
        outer_axes |= 1u << page_axis
        layout.slots *= v.shape[page_axis]
        layout.page_stride = v.strides[page_axis]
    if axes.batch != NO_AXIS:
        batch_axis = find_axis(v, axes.batch, "batch_axis")
        if axis == batch_axis or v.shape[batch_axis] != accepted.batch:
            raise ValueError(
                f"cache must have the batch of {accepted.batch} on axis {batch_axis} (batch_axis) "
                f"and its slots on another, got shape {shape_of(v)} with slots on axis {axis}")
        outer_axes |= 1u << batch_axis
        layout.request_stride = v.strides[batch_axis]
    describe_slab(&layout.slab, v, v, outer_axes)
    cache.span = span_of(v)
    cache.data = v.data if slab_units(&layout.slab) else NULL
    return 0


cdef inline bint same_layout(const ts_cache_layout* a, const ts_cache_layout* b) noexcept nogil:
    return memcmp(a, b, sizeof(ts_cache_layout)) == 0


cdef void skip_duplicates(Cache* caches, int64_t count) noexcept nogil:
    """Clears `data` for each array that repeats an earlier one.

    Layers may share one array, and compacting it twice would move the wrong rows.
    """
    cdef uint64_t seen[256]  # one bit per address hash; only a set bit calls for a search
    cdef uint64_t bit
    cdef int64_t index, earlier
    memset(seen, 0, sizeof(seen))
    for index in range(count):
        bit = <uintptr_t>caches[index].data * GOLDEN >> 50
        for earlier in range(index if seen[bit >> 6] >> (bit & 63) & 1 else 0):
            if caches[earlier].data == caches[index].data and same_layout(
                &caches[earlier].layout, &caches[index].layout
            ):
                caches[index].data = NULL
                break
        seen[bit >> 6] |= 1ULL << (bit & 63)


cdef inline uint64_t hash_layout(uint64_t digest, const View* v) noexcept nogil:
    cdef uint64_t array_hash = <uintptr_t>v.data * 31 + v.itemsize
    cdef int axis
    for axis in range(v.ndim):
        array_hash *= GOLDEN
        array_hash += <uint64_t>v.shape[axis] << 37 ^ <uint64_t>v.strides[axis]
    digest = (digest ^ array_hash) * GOLDEN
    return digest ^ digest >> 29


cdef int by_start(const void* a, const void* b) noexcept nogil:
    cdef const char* first = (<const IndexedSpan*>a).span.start
    cdef const char* second = (<const IndexedSpan*>b).span.start
    return (first > second) - (first < second)


cdef int check_disjoint(const Cache* caches, cache, int64_t count) except -1:
    """Raises if two different arrays share elements, which would then be moved twice.

    Their address ranges may overlap, as when keys and values are interleaved in one tensor.
    """
    cdef int64_t at, later, index, moving = 0
    cdef bytearray memory = bytearray(count * sizeof(IndexedSpan))
    cdef IndexedSpan* spans = <IndexedSpan*><char*>memory
    cdef list arrays = []
    for index in range(count):
        if caches[index].data and caches[index].span.start < caches[index].span.end:
            spans[moving].span, spans[moving].index = caches[index].span, index
            moving += 1
    qsort(spans, moving, sizeof(IndexedSpan), by_start)
    for at in range(moving):
        for later in range(at + 1, moving):
            if spans[later].span.start >= spans[at].span.end:
                break
            if not arrays:
                flatten(cache, arrays, 0)
                arrays = [dummy_array(layout_of(array)) for array in arrays]
            pair = sorted((spans[at].index, spans[later].index))
            if pair[1] >= len(arrays) or share_elements(arrays[pair[0]], arrays[pair[1]]):
                raise ValueError(
                    f"the arrays in cache must be identical or disjoint, but arrays {pair[0]} and "
                    f"{pair[1]} share a part of their memory")
    return 0


cdef tuple layout_of(array):
    cdef View v
    view_stored(array, "cache", &v)
    strides = tuple([v.strides[axis] for axis in range(v.ndim)])
    return <uintptr_t>v.data, v.itemsize, shape_of(&v), strides


cdef inline int64_t path_length(Accepted accepted, int64_t request) noexcept nogil:
    return min(accepted.totals[request], accepted.width)


cdef int check_slots(Accepted accepted, const ts_compact_job* job, int64_t slots) except -1:
    cdef int64_t request, i, row, previous, slot
    for request in range(accepted.requests):
        previous = -1
        for i in range(path_length(accepted, request)):
            row = accepted.planes[ROWS, request, i]
            if not previous < row < accepted.width:
                where = entry_name("accepted.rows", accepted.batch, request, i, ABSENT)
                raise ValueError(f"{where} must be in {previous + 1}..{accepted.width - 1}, "
                                 f"got {row}")
            previous = row
            if not ts_in_range(ts_slot_of(job, request, i), slots):
                row = i
            slot = ts_slot_of(job, request, row)
            if ts_in_range(slot, slots):
                continue
            if job.slots.data:
                bad_entry(&job.slots, "slots", accepted.batch, request, row, ABSENT,
                          f"a slot in 0..{slots - 1}")
            raise ValueError(
                f"cache must be long enough for slot past + row = {slot - row} + {row}, "
                f"got {slots} slots")
    return 0


cdef int move_on_host(
    Accepted accepted, const ts_compact_job* job, const Cache* caches, int64_t count
) except -1:
    cdef int64_t index, request, i, row, source, target, work = 0
    cdef const ts_cache_layout* layout
    cdef char* data
    cdef double moves = 0
    for request in range(accepted.requests):
        moves += path_length(accepted, request)
    for index in range(count):
        work += slab_units(&caches[index].layout.slab)
    state = ts_release_gil(moves * work)
    for index in range(count):
        layout = &caches[index].layout
        for request in range(accepted.requests if caches[index].data else 0):
            data = caches[index].data + request * layout.request_stride
            # Rows ascend, so no move overwrites a row that a later one needs.
            for i in range(path_length(accepted, request)):
                row = accepted.planes[ROWS, request, i]
                if not i < row < accepted.width:
                    continue
                source, target = ts_slot_of(job, request, row), ts_slot_of(job, request, i)
                if source != target and ts_in_range(source, layout.slots) and ts_in_range(
                    target, layout.slots
                ):
                    copy_slab(&layout.slab, data + ts_slot_offset(layout, target),
                              data + ts_slot_offset(layout, source))
    ts_restore_gil(state)
    return 0


cdef int move_on_device(
    Accepted accepted, const ts_compact_job* job, const Cache* caches, int64_t count, Queue queue
) except -1:
    """Compacts all arrays in one launch, or in several if `Parameters` cannot hold them all."""
    cdef Parameters parameters
    cdef ts_compact_job* listed = &parameters.job
    cdef int64_t index = 0, layout, layouts
    memcpy(listed, job, sizeof(ts_compact_job))
    listed.accepted = accepted_fields(accepted)
    while index < count:
        listed.arrays = listed.tiles = layouts = 0
        while index < count and listed.arrays < TS_MANY_ARRAYS:
            if caches[index].data:
                layout = 0
                while layout < layouts and not same_layout(
                    &listed.layouts[layout], &caches[index].layout
                ):
                    layout += 1
                if layout == TS_CACHE_LAYOUTS:
                    break
                layouts = max(layouts, layout + 1)
                listed.layouts[layout] = caches[index].layout
                listed.tiles = max(
                    listed.tiles, ts_ceil_div(slab_units(&listed.layouts[layout].slab), 128))
                parameters.arrays[listed.arrays] = ts_cache_array(caches[index].data, layout)
                listed.arrays += 1
            index += 1
        few = listed.arrays <= TS_FEW_ARRAYS
        size = sizeof(ts_compact_job) + sizeof(ts_cache_array) * (
            TS_FEW_ARRAYS if few else TS_MANY_ARRAYS)
        launch(COMPACT if few else COMPACT_MANY, queue,
               listed.arrays * accepted.requests * listed.tiles, 128, &parameters, size)
    return 0
