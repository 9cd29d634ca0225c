"""The draft tree."""

from libc.stdint cimport int64_t

from treespec.capi cimport TREESPEC_ROW_LIMIT
from treespec.core._arrays cimport (
    HOST,
    UNBATCHED,
    View,
    indexed,
    null_array,
    place_of,
    view_integers,
)
from treespec.core._block cimport Block, check_unshared, overlaps_block, place_like, take_as_out
from treespec.core._checks cimport (
    ABSENT,
    Extent,
    bad_entry,
    batch_of,
    check_extent,
    check_width,
    span_of,
    whole_number,
)
from treespec.core._jobs cimport (
    TS_INT64,
    TS_MAX_TOKEN,
    TS_STACKED_TREES,
    is_token,
    threads_for,
    ts_array,
    ts_assign_job,
    ts_in_range,
    ts_get,
    ts_pad_tree,
    ts_release_gil,
    ts_restore_gil,
    ts_stack_job,
    ts_stack_row,
)
from treespec.core._launch cimport any_torch, launch, queue_for
from treespec.cuda._driver cimport Kernel

from treespec.core._drawing import draw_rows
from treespec.core._places import NUMPY, device_name
from treespec.core._results import to_pickle

cdef Kernel ASSIGN_TREE = Kernel("tree.assign_tree")
cdef Kernel STACK = Kernel("tree.stack")


cdef class Tree(Block):
    """The rows that one verify pass runs, for one request or a batch.

    `tokens` and `parents` are ``[..., N]`` and are copied. Row 0 is the root, the last committed
    token, and is its own parent. Every other row has a lower parent. Rows after the real ones may
    be padding: each is its own parent, and gets token 0 and depth 0.

    >>> Tree([5, 10, 20, 11, 21], [0, 0, 1, 0, 1]).depths.tolist()
    [0, 1, 2, 1, 2]
    """

    def __init__(self, tokens, parents):
        cdef View v
        owner = view_integers(tokens, "tokens", &v)
        batch = batch_of(&v, "tokens", 1, "N")
        width = check_width(v.shape[v.ndim - 1], "tokens")
        if isinstance(tokens, (list, tuple)):
            tokens = owner
        self.allocate(place_of(tokens, &v), batch, width, TREE_PLANES)
        self.assign(tokens, parents)

    @staticmethod
    def empty(width, *, batch=None, like=None):
        """A buffer for ``out=``, in the library and on the device of `like`.

        It starts as a root alone, followed by padding.
        """
        cdef Tree tree = Tree.__new__(Tree)
        cdef ts_assign_job job
        tree.allocate_like(width, batch, like, TREE_PLANES)
        job.tokens = job.parents = null_array()
        run_assign(tree, &job, False)
        return tree

    @staticmethod
    def stack(trees, *, width=None, out=None):
        """Stacks unbatched trees into a batch.

        They are padded to `width`. The default is the width of the widest tree, or of `out`.

        >>> Tree.stack([Tree([5], [0]), Tree([6, 7], [0, 0])]).parents.tolist()
        [[0, 1], [0, 0]]
        """
        if not isinstance(trees, (list, tuple)):
            raise TypeError(f"trees must be a list or a tuple, got {type(trees).__name__}")
        return stack_trees(tuple(trees), width, out)

    def __getitem__(self, index):
        """One request of a batch, or a slice of them, as a view. It may serve as ``out=``."""
        return as_tree(self, "tree").view(Tree.__new__(Tree), index)

    def assign(self, tokens, parents):
        """Refills this tree in place, and returns it."""
        cdef View token_view, parent_view
        cdef ts_assign_job job
        as_tree(self, "tree")
        token_owner = view_integers(tokens, "tokens", &token_view)
        parent_owner = view_integers(parents, "parents", &parent_view)
        job.tokens = source_field(self, TOKENS, &token_view, "tokens")
        job.parents = source_field(self, PARENTS, &parent_view, "parents")
        if self.device == HOST:
            check_rows(self, &job.tokens, &job.parents)
        self.mark_fields_written()
        run_assign(self, &job, self.device != HOST and any_torch(token_owner, parent_owner))
        return self

    cdef int assign_from_scratch(self, bint with_torch) except -1:
        """Refills this tree from its scratch, which holds checked tokens and then parents."""
        cdef ts_assign_job job
        job.tokens = job.parents = own_field(self, TOKENS)
        job.tokens.data = <char*>self.scratch
        job.parents.data = <char*>(self.scratch + self.requests * self.width)
        return run_assign(self, &job, with_torch)

    def to(self, like):
        """A copy in the library and on the device of `like`. A change of device synchronises."""
        cdef Tree copy = Tree.__new__(Tree)
        cdef ts_assign_job job
        as_tree(self, "tree")
        place = place_like(like)
        if self.device == HOST or place.device != self.device:
            self.copy_to(copy, place)
            return copy
        copy.allocate(place, self.batch, self.width, TREE_PLANES)
        job.tokens, job.parents = own_field(self, TOKENS), own_field(self, PARENTS)
        run_assign(copy, &job, any_torch(self.storage))
        return copy

    def validate(self):
        """Raises ValueError unless this is a valid tree. On CUDA it waits for the device."""
        cdef Tree found = on_host(self)
        rebuilt = Tree(found.tokens, found.parents)
        for name in ("tokens", "depths", "sizes"):
            if (getattr(rebuilt, name) != getattr(found, name)).any():
                raise ValueError(f"tree.{name} does not agree with tree.parents")

    @property
    def tokens(self):
        """int64 ``[..., N]``."""
        return self.field(TOKENS)

    @property
    def parents(self):
        """int64 ``[..., N]``."""
        return self.field(PARENTS)

    @property
    def depths(self):
        """int64 ``[..., N]``."""
        return self.field(DEPTHS)

    @property
    def sizes(self):
        """int64 ``[...]``: the number of rows that are not padding, the root included."""
        return self.field(TREE_PLANES)

    def __reduce__(self):
        return Tree, to_pickle(self.tokens, self.parents)

    def __repr__(self):
        if self.device == HOST:
            return f"Tree(tokens={self.tokens!r}, parents={self.parents!r})"
        return f"<Tree of shape {tuple(self.tokens.shape)} on {device_name(self.device)}>"

    def __str__(self):
        cdef Tree tree = on_host(self)
        if tree.batch == UNBATCHED:
            return draw_rows(tree.parents.tolist(), tree.tokens.tolist())
        drawings = map(draw_rows, tree.parents.tolist(), tree.tokens.tolist())
        return "\n".join([f"request {index}\n{text}" for index, text in enumerate(drawings)])


cdef Tree stack_trees(tuple trees, width, out):
    cdef ts_stack_job job
    cdef Tree tree, stacked
    cdef int64_t at, request, row, widest = 1
    cdef bint with_torch = False
    if not trees:
        raise ValueError("trees must hold at least one tree, got none")
    cdef Tree leading = as_tree(trees[0], "each of trees")
    for at in range(len(trees)):
        tree = as_tree(trees[at], "each of trees")
        if tree.batch != UNBATCHED or tree.device != leading.device:
            tree.mismatch(f"trees[{at}]", Extent(leading.device, UNBATCHED, tree.width, ABSENT))
        widest = max(widest, tree.width)
        with_torch |= tree.device != HOST and any_torch(tree.storage)
    if width is None:
        widest = padded_width(widest, out)
    else:
        widest = whole_number(width, "width", widest, TREESPEC_ROW_LIMIT)
    stacked = result_tree(
        out, "out", leading.place, Extent(leading.device, len(trees), widest, ABSENT))
    for at in range(len(trees) if out is not None else 0):
        check_unshared(stacked, <Tree>trees[at], "trees")

    job.out = tree_fields(stacked)
    for at in range(0, len(trees), TS_STACKED_TREES):
        job.first, job.count = at, min(TS_STACKED_TREES, len(trees) - at)
        for request in range(job.count):
            job.trees[request] = tree_fields(<Tree>trees[at + request])
        if stacked.device != HOST:
            launch(STACK, queue_for(stacked, with_torch), job.count, threads_for(widest, 256),
                   &job, sizeof(job))
        for request in range(job.count if stacked.device == HOST else 0):
            for row in range(widest):
                ts_stack_row(&job, request, row)
    return stacked


cdef Tree on_host(Tree tree):
    cdef Tree copy = Tree.__new__(Tree)
    as_tree(tree, "tree").copy_to(copy, NUMPY)
    return copy


cdef int not_a_tree(object tree, str name) except -1:
    got = "one that was never initialised" if isinstance(tree, Tree) else type(tree).__name__
    raise TypeError(f"{name} must be a Tree, got {got}")


cdef Tree result_tree(object out, str name, object place, Extent extent):
    cdef Tree tree
    if out is not None:
        tree = as_tree(out, name)
        take_as_out(tree, name, extent)
    else:
        tree = Tree.__new__(Tree)
        tree.allocate(place, extent.batch, extent.rows, TREE_PLANES)
    return tree


cdef ts_array own_field(Tree tree, int plane) noexcept:
    cdef ts_array array = null_array()
    array.data = <char*>(tree.data + plane * tree.plane)
    array.dtype = TS_INT64
    array.strides[0], array.strides[1] = 8 * tree.width, 8
    return array


cdef ts_array source_field(Tree tree, int plane, const View* v, str name) except *:
    """Checks an argument of `assign`, which may alias the field that it replaces."""
    check_extent(v, name, extent_of(tree))
    cdef ts_array given = indexed(v, tree.batch), field = own_field(tree, plane)
    if overlaps_block(tree, span_of(v)) and not (
        given.data == field.data
        and given.dtype == field.dtype
        and (tree.requests == 1 or given.strides[0] == field.strides[0])
        and (tree.width == 1 or given.strides[1] == field.strides[1])
    ):
        raise ValueError(f"{name} must be tree.{name} itself or share no memory with the tree")
    return given


cdef int check_rows(Tree tree, const ts_array* tokens, const ts_array* parents) except -1:
    cdef int64_t request, row, parent, size
    for request in range(tree.requests):
        size = 0
        for row in range(tree.width):
            parent = ts_get(parents, request, row, 0)
            if row and parent == row:
                continue
            if size < row or not ts_in_range(parent, max(row, 1)):
                bad_entry(parents, "parents", tree.batch, request, row, ABSENT,
                          expected_parent(row, size))
            if not is_token(ts_get(tokens, request, row, 0)):
                bad_entry(tokens, "tokens", tree.batch, request, row, ABSENT,
                          f"a token in 0..{TS_MAX_TOKEN}")
            size += 1
    return 0


cdef str expected_parent(int64_t row, int64_t size):
    if row == 0:
        return "0, as the root is its own parent"
    if size < row:
        return f"{row}, as only padding may follow the padding at row {size}"
    return f"an earlier row, or {row} for padding"


cdef int run_assign(Tree tree, ts_assign_job* job, bint with_torch) except -1:
    if tree.device != HOST:
        job.out = tree_fields(tree)
        launch(ASSIGN_TREE, queue_for(tree, with_torch), tree.requests, 32, job, sizeof(job[0]))
        return 0
    state = ts_release_gil(tree.requests * tree.width)
    for request in range(tree.requests):
        assign_request(tree, job, request)
    ts_restore_gil(state)
    return 0


cdef void assign_request(Tree tree, const ts_assign_job* job, int64_t request) noexcept nogil:
    cdef int64_t size = 1, parent, depth
    tree.planes[TOKENS, request, 0] = ts_get(&job.tokens, request, 0, 0) if job.tokens.data else 0
    while job.parents.data and size < tree.width:
        parent = ts_get(&job.parents, request, size, 0)
        if not ts_in_range(parent, size):
            break
        tree.planes[TOKENS, request, size] = ts_get(&job.tokens, request, size, 0)
        tree.planes[PARENTS, request, size] = parent
        depth = tree.planes[DEPTHS, request, parent] if parent else 0
        tree.planes[DEPTHS, request, size] = depth + 1
        size += 1
    pad_tree(tree, request, size)


cdef void pad_tree(Tree tree, int64_t request, int64_t size) noexcept nogil:
    """Sets the root's parent and depth, pads the rows from `size` on, and records the size."""
    ts_pad_tree(tree_fields(tree), request, size)
