"""One request's drafting: growing a tree from forecasts, and learning from each step."""

cimport cython
from libc.math cimport log
from libc.stdint cimport int64_t, uint32_t
from libc.stdlib cimport free, malloc

from treespec.capi cimport TREESPEC_ROW_LIMIT
from treespec.core._accepted cimport EMITTED, ROWS, Accepted, as_accepted
from treespec.core._arrays cimport (
    HOST,
    UNBATCHED,
    View,
    indexed,
    place_of,
    shape_of,
    view_floats,
    view_integers,
)
from treespec.core._block cimport check_fits
from treespec.core._checks cimport (
    ABSENT,
    Extent,
    check_device,
    check_extent,
    check_range,
    whole_number,
)
from treespec.core._heap cimport Heap, entry, item_in, pop, push
from treespec.core._jobs cimport TS_MAX_TOKEN, ts_array, ts_below, ts_get, ts_line, ts_line_at
from treespec.core._tree cimport PARENTS, TOKENS, Tree, as_tree
from treespec.drafters._context cimport Context, extend
from treespec.drafters._lookup cimport remember_follower
from treespec.drafters._predictor cimport Candidate, Forecast, Predictor, is_copied
from treespec.drafters._recycling cimport Likeliest, likeliest_in, recycle
from treespec.drafters._table cimport FOLLOWERS

from treespec.drafters._protocol import Draft

TOP_LOGITS = FOLLOWERS
# A path less likely than this is not worth a row.
cdef double MAX_COST = -log(0.005)


cdef struct Node:
    Context context
    Forecast forecast
    double cost  # minus the log of its path's chance
    double logprob
    int64_t parent
    int taken    # how many of its candidates, best first, have been used


cdef struct Step:
    int64_t request, count  # its index in a batch, and the tokens of its path that were emitted
    int64_t start           # its first row in the logits
    const View* values      # the logits, or each row's greatest ones, or null
    const View* tokens      # those of the greatest ones; without data if the logits are whole


@cython.final
cdef class Request:
    cdef Predictor predictor
    cdef uint32_t number
    cdef Context context
    cdef list shape  # each node's (parent, rank), or None to grow the likeliest tree

    def __cinit__(self, Predictor predictor not None, uint32_t number, list shape, prompt):
        cdef View v
        cdef int64_t index
        _owner = view_integers(prompt, "prompt", &v)
        check_device(&v, "prompt", HOST)
        if v.ndim != 1 or v.shape[0] == 0:
            raise ValueError(f"prompt must be 1 or more tokens in a line, got {shape_of(&v)}")
        check_range(&v, "prompt", UNBATCHED, 0, TS_MAX_TOKEN, "a token")
        self.predictor, self.number, self.shape = predictor, number, shape
        cdef ts_array tokens = indexed(&v, UNBATCHED)
        for index in range(v.shape[0]):
            self.append(ts_get(&tokens, 0, index, 0), False)

    cdef int append(self, uint32_t token, bint generated) except -1:
        cdef bint copied = generated and self.predictor.learn(&self.context, self.number, token)
        if self.predictor.lookup:
            remember_follower(self.predictor.table, &self.context, token, self.number, generated)
        extend(&self.context, token, copied)
        return 0

    def propose(self, nodes):
        cdef int64_t row, size, width = width_for(nodes)
        cdef Node* tree = new_nodes(width)
        try:
            size = self.draft(tree, width)
            return Draft([tree[row].context.tokens[0] for row in range(size)],
                         [tree[row].parent for row in range(size)],
                         [tree[row].logprob for row in range(size)])
        finally:
            free(tree)

    cdef int64_t draft(self, Node* tree, int64_t width) except -1:
        tree.context, tree.cost, tree.logprob = self.context, 0, 0
        tree.parent = tree.taken = 0
        self.predictor.predict(&tree.context, self.number, &tree.forecast)
        return self.grow(tree, width) if self.shape is None else self.fill(tree, width)

    cdef void add_node(self, Node* tree, int64_t row, int64_t parent, int rank) noexcept:
        cdef const Candidate* candidate = ranked(&tree[parent], rank)
        cdef Node* node = &tree[row]
        node.context, node.parent, node.taken = tree[parent].context, parent, 0
        node.logprob = log(candidate.chance)
        node.cost = tree[parent].cost - node.logprob
        extend(&node.context, candidate.token, is_copied(candidate))
        self.predictor.predict(&node.context, self.number, &node.forecast)

    cdef int64_t grow(self, Node* tree, int64_t width) noexcept:
        """Best first. The frontier holds each row's best unused candidate."""
        cdef Heap frontier = Heap(<int64_t*>(tree + width), 0)
        cdef int64_t parent, size = 1
        offer(&frontier, tree, 0, 0)
        while size < width and frontier.size:
            parent = item_in(pop(&frontier))
            self.add_node(tree, size, parent, tree[parent].taken - 1)
            offer(&frontier, tree, parent, tree[parent].taken)
            offer(&frontier, tree, size, 0)
            size += 1
        return size

    cdef int64_t fill(self, Node* tree, int64_t width) except -1:
        """Leaves out the places of the shape that have no candidate."""
        cdef int64_t parent, rank, size = 1
        rows = [0]
        for above, rank in self.shape:
            parent = rows[above]
            if parent < 0 or size == width or rank >= tree[parent].forecast.size:
                rows.append(-1)
                continue
            self.add_node(tree, size, parent, rank)
            rows.append(size)
            size += 1
        return size

    def update(self, tree, accepted, logits=None):
        self.learn_checked(tree, accepted, logits, None)

    cdef int learn_checked(self, tree, accepted, logits, top_tokens) except -1:
        cdef Tree verified = as_tree(tree, "tree")
        cdef Accepted path = as_accepted(accepted, "accepted")
        cdef Extent extent = Extent(HOST, UNBATCHED, verified.width, ABSENT)
        cdef View values, tokens
        check_fits(verified, "tree", extent)
        check_fits(path, "accepted", extent)
        _owners = None if logits is None else view_logits(logits, extent.rows, &values)
        tokens.data, tokens.ndim = NULL, 0
        if top_tokens is not None:
            _owners = _owners, view_integers(top_tokens, "top_tokens", &tokens)
            extent.columns = values.shape[1]
            check_extent(&tokens, "top_tokens", extent)
        elif logits is not None and self.predictor.recycling and values.device != HOST:
            _owners = view_shortlist(logits, &values, &tokens)
        cdef Step step = Step(0, path.totals[0], 0, &values, &tokens)
        if logits is None:
            step.values = NULL
        return self.learn(verified, path, step)

    def _update_from_top(self, tree, accepted, top_logits, top_tokens):
        """Takes each row's `TOP_LOGITS` greatest logits and their tokens, both on the host."""
        self.learn_checked(tree, accepted, top_logits, top_tokens)

    cdef int learn(self, Tree tree, Accepted path, Step step) except -1:
        cdef Context root = self.context
        cdef int64_t i
        # Learning comes first, or recycling would already have told it the answer.
        for i in range(min(step.count, path.width)):
            self.append(path.planes[EMITTED, step.request, i], True)
        if step.values and self.predictor.recycling:
            self.recycle_rows(root, tree, path, step)
        return 0

    cdef int recycle_rows(self, Context root, Tree tree, Accepted path, Step step) except -1:
        cdef const View* values = step.values
        cdef Context* contexts = <Context*>malloc(tree.width * sizeof(Context))
        cdef ts_array logits = indexed(values, UNBATCHED), names = indexed(step.tokens, UNBATCHED)
        cdef ts_line line
        cdef Likeliest likeliest
        cdef int64_t row, parent, rank, depth = 0, request = step.request
        cdef bint on_path
        if contexts == NULL:
            raise MemoryError()
        try:
            for row in range(min(tree.width, values.shape[0] - step.start)):
                parent = tree.planes[PARENTS, request, row]
                if row and not ts_below(parent, row):
                    break
                contexts[row] = contexts[parent] if row else root
                if row:
                    extend(&contexts[row], tree.planes[TOKENS, request, row], False)
                line = ts_line_at(&logits, 0, step.start + row, values.shape[1])
                likeliest = likeliest_in(&line, values.shape[1])
                for rank in range(likeliest.size if names.data else 0):
                    likeliest.tokens[rank] = ts_get(
                        &names, 0, step.start + row, likeliest.tokens[rank])
                on_path = path.planes[ROWS, request, depth] == row
                depth += on_path
                recycle(self.predictor.table, &contexts[row], &likeliest, self.number, on_path)
        finally:
            free(contexts)
        return 0


def propose_all(
    list requests not None, nodes, int64_t[:, :] tokens not None, int64_t[:, :] parents not None,
    float[:, :] logprobs not None
):
    """Writes each request's draft into its line of the arrays. An entry may be None."""
    cdef int64_t at, row, width = width_for(nodes)
    cdef Request request
    if not (
        len(requests) == tokens.shape[0] == parents.shape[0] == logprobs.shape[0]
        and width <= tokens.shape[1] == parents.shape[1] == logprobs.shape[1]
    ):
        raise ValueError("the arrays must have a line for each request, with room for its nodes")
    cdef Node* tree = new_nodes(width)
    try:
        for at in range(len(requests)):
            request = requests[at]
            for row in range(0 if request is None else request.draft(tree, width)):
                tokens[at, row] = tree[row].context.tokens[0]
                parents[at, row], logprobs[at, row] = tree[row].parent, tree[row].logprob
    finally:
        free(tree)


def update_all(
    list requests not None, Tree trees not None, Accepted paths not None,
    const int64_t[:] counts not None, const int64_t[:] starts not None, logits, top_tokens=None
):
    """`update` for a batch on the host, whose rows of `logits` begin at `starts`.

    With `top_tokens`, the logits are only each row's `TOP_LOGITS` greatest.
    """
    cdef Extent extent = Extent(HOST, len(requests), trees.width, ABSENT)
    cdef View values, tokens
    cdef Request request
    cdef int64_t at
    check_fits(trees, "trees", extent)
    check_fits(paths, "paths", extent)
    _owners = view_logits(logits, len(logits), &values)
    check_device(&values, "logits", HOST)
    tokens.data, tokens.ndim = NULL, 0
    if top_tokens is not None:
        _owners = _owners, view_integers(top_tokens, "top_tokens", &tokens)
        extent = Extent(HOST, UNBATCHED, values.shape[0], values.shape[1])
        check_extent(&tokens, "top_tokens", extent)
    if not len(requests) == counts.shape[0] == starts.shape[0]:
        raise ValueError("counts and starts must have an entry for each request")
    for at in range(len(requests)):
        request = requests[at]
        if request is not None and counts[at] > 0 and starts[at] >= 0:
            request.learn(trees, paths, Step(at, counts[at], starts[at], &values, &tokens))


def extend_all(list requests not None, list tokens not None):
    """Adds each request's list of new tokens to its text, as to a prompt. That is several times
    cheaper than learning from a step.
    """
    cdef Request request
    for request, own in zip(requests, tokens, strict=True):
        for token in () if request is None else own:
            request.append(token, False)


cdef int64_t width_for(nodes) except -1:
    return 1 + whole_number(nodes, "nodes", 0, TREESPEC_ROW_LIMIT - 1)


cdef Node* new_nodes(int64_t width) except NULL:
    """With room after them for the frontier."""
    cdef Node* tree = <Node*>malloc(width * (sizeof(Node) + sizeof(int64_t)))
    if tree == NULL:
        raise MemoryError()
    return tree


cdef object view_logits(logits, int64_t width, View* values):
    owner = view_floats(logits, "logits", values)
    if values.ndim != 2 or values.shape[0] != width or values.shape[1] == 0:
        raise ValueError(f"logits must have shape ({width}, vocabulary), got {shape_of(values)}")
    return owner


cdef object view_shortlist(logits, View* values, View* tokens):
    """Brings a device's greatest logits to the host, together with their tokens."""
    best, names = place_of(logits, values).shortlist(logits, min(values.shape[1], FOLLOWERS))
    return view_floats(best, "logits", values), view_integers(names, "logits", tokens)


cdef const Candidate* ranked(Node* node, int rank) noexcept:
    """Sorts a node's candidates only as far as they are asked for."""
    cdef Candidate* candidates = node.forecast.candidates
    cdef int index, best
    while node.taken <= rank:
        best = node.taken
        for index in range(best + 1, node.forecast.size):
            best = index if candidates[index].chance > candidates[best].chance else best
        candidates[node.taken], candidates[best] = candidates[best], candidates[node.taken]
        node.taken += 1
    return &candidates[rank]


cdef void offer(Heap* frontier, Node* tree, int64_t row, int rank) noexcept:
    if rank == tree[row].forecast.size:
        return
    cdef double cost = tree[row].cost - log(ranked(&tree[row], rank).chance)
    if cost < MAX_COST:
        push(frontier, entry(<int64_t>(cost * 1e9), row))
