"""The built-in drafters' work: guessing from a request's forecasts, and learning from its steps."""

cimport cython
from libc.math cimport log
from libc.stdint cimport int32_t, int64_t, uint32_t
from libc.stdlib cimport free, malloc

from treespec.capi cimport TREESPEC_ROW_LIMIT
from treespec.core._accepted cimport EMITTED, ROWS, as_accepted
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
from treespec.core._jobs cimport TS_MAX_TOKEN, ts_array, ts_get, ts_in_range, ts_line, ts_line_at
from treespec.core._tree cimport PARENTS, TOKENS, Tree, as_tree
from treespec.drafters._candidates cimport Candidates
from treespec.drafters._context cimport CONTEXT_TOKENS, Context, extend
from treespec.drafters._predictor cimport Candidate, Forecast, Predictor, is_copied
from treespec.drafters._recycling cimport Likeliest, likeliest_in, prefetch_recycled, recycle
from treespec.drafters._source cimport Growth, Node, Source, Step, add_guess, reserve, weigh_in
from treespec.drafters._suffixes cimport remember_follower
from treespec.drafters._table cimport FOLLOWERS
from treespec.planning._account cimport Account

import numpy as np

from treespec.drafters._protocol import Draft

TOP_LOGITS = FOLLOWERS
cdef float LEAST_PATH_CHANCE = 0.005  # A less likely path is not worth a row.


cdef enum:
    RANK, FIRST_CHILD, NEXT_SIBLING


cdef enum:
    FEW_ROWS = 64


@cython.final
cdef class Lookup:
    """One request's `Drafting`."""

    def __cinit__(self, Predictor predictor not None, uint32_t number, shape, prompt):
        """`shape` is from `linked_shape`, or None."""
        cdef View v
        cdef int64_t index
        _owner = view_integers(prompt, "prompt", &v)
        check_device(&v, "prompt", HOST)
        if v.ndim != 1 or v.shape[0] == 0:
            raise ValueError(f"prompt must be 1-D with at least 1 token, got shape {shape_of(&v)}")
        check_range(&v, "prompt", UNBATCHED, 0, TS_MAX_TOKEN, "a token")
        self.predictor, self.number, self.shape, self.unread = predictor, number, shape, []
        cdef ts_array tokens = indexed(&v, UNBATCHED)
        for index in range(v.shape[0]):
            self.append(ts_get(&tokens, 0, index, 0), False)

    cdef int append(self, uint32_t token, bint generated) except -1:
        cdef bint copied = generated and self.predictor.learn(&self.context, self.number, token)
        if self.predictor.lookup:
            remember_follower(self.predictor.table, &self.context, token, self.number, generated)
        extend(&self.context, token, copied)
        return 0

    cdef int catch_up(self, int64_t most) except -1:
        """Indexes unread tokens like a prompt's, which trains nothing and is much cheaper."""
        cdef int64_t at, count = min(most, len(self.unread))
        for at in range(count):
            self.append(self.unread[at], False)
        if count:
            del self.unread[:count]
        return 0

    def propose(self, nodes):
        cdef int64_t row, width = 1 + whole_number(nodes, "nodes", 0, TREESPEC_ROW_LIMIT - 1)
        cdef Growth* growth = ALONE.growths
        cdef Node* node
        # No Python runs until the nodes are read, so no other thread can use `ALONE` meanwhile.
        cdef list tokens = [], parents = [], logprobs = []
        ONLY_SOURCE.lookups[0], ONLY_SOURCE.has_rows = self, self.shape is not None
        try:
            ALONE.begin(0, self.context.tokens[0], width - 1)
            while growth.size < width and growth.frontier.size:
                ALONE.take(0)
            ALONE.arrange(0, growth.size)
            for row in range(growth.size):
                node = &growth.nodes[growth.taken[row]]
                tokens.append(node.token)
                parents.append(growth.nodes[node.parent].row)
                logprobs.append(log(node.stated))
        finally:
            ONLY_SOURCE.lookups[0] = None
        return tuple.__new__(Draft, (tokens, parents, logprobs))

    def update(self, tree, accepted, logits=None):
        self.learn_checked(tree, accepted, logits, None)

    def _update_from_top(self, tree, accepted, top_logits, top_tokens):
        """Like `update`, given each row's `TOP_LOGITS` top logits and their tokens, on the host."""
        self.learn_checked(tree, accepted, top_logits, top_tokens)

    cdef int learn_checked(self, tree, accepted, logits, top_tokens) except -1:
        cdef Step step = Step.__new__(Step)
        cdef View scores, tokens
        cdef int64_t first_row = 0
        step.tree, step.accepted = as_tree(tree, "tree"), as_accepted(accepted, "accepted")
        cdef Extent extent = Extent(HOST, UNBATCHED, step.tree.width, ABSENT)
        check_fits(step.tree, "tree", extent)
        check_fits(step.accepted, "accepted", extent)
        if (root := step.tree.planes[TOKENS, 0, 0]) != self.context.tokens[0]:
            raise ValueError(
                f"the tree's root must be the text's last token, {self.context.tokens[0]}, got "
                f"{root}. Start the request with its whole prompt, and update it after every step")
        if logits is not None:
            _owners = view_logits(logits, extent.rows, &scores)
            if top_tokens is not None:
                _owners = _owners, view_integers(top_tokens, "top_tokens", &tokens)
                extent.columns = scores.shape[1]
                check_extent(&tokens, "top_tokens", extent)
                step.show(&scores, &tokens)
            elif scores.device == HOST:
                step.show(&scores, NULL)
            elif self.predictor.recycling:
                _owners = view_shortlist(logits, &scores, &tokens)
                step.show(&scores, &tokens)
        step.count_of, step.start_of = step.accepted.total_data, &first_row
        return self.learn(step, 0)

    cdef int learn(self, Step step, int64_t slot) except -1:
        cdef Context root = self.context
        cdef int64_t at
        # Train the predictor before recycling this step's logits. Otherwise the table would
        # already hold the tokens that the predictor is trained to predict.
        for at in range(min(step.count_of[slot], step.accepted.width)):
            self.append(step.accepted.planes[EMITTED, slot, at], True)
        if step.scores.data and self.predictor.recycling:
            self.recycle_rows(root, step, slot)
        return 0

    cdef int recycle_rows(self, Context root, Step step, int64_t slot) except -1:
        cdef Tree tree = step.tree
        cdef Context few[FEW_ROWS]
        cdef Context* contexts = few
        cdef ts_line line
        cdef Likeliest likeliest
        cdef int64_t row, parent, rank, depth = 0, start = step.start_of[slot]
        cdef bint on_path
        if tree.width > FEW_ROWS:
            contexts = <Context*>malloc(tree.width * sizeof(Context))
        if contexts == NULL:
            raise MemoryError()
        try:
            for row in range(min(tree.width, step.rows - start)):
                parent = tree.planes[PARENTS, slot, row]
                if row and not ts_in_range(parent, row):
                    break
                contexts[row] = contexts[parent] if row else root
                if row:
                    extend(&contexts[row], tree.planes[TOKENS, slot, row], False)
                prefetch_recycled(self.predictor.table, &contexts[row])
                line = ts_line_at(&step.scores, slot, start + row, step.columns)
                likeliest = likeliest_in(&line)
                for rank in range(likeliest.size if step.score_tokens.data else 0):
                    likeliest.tokens[rank] = ts_get(
                        &step.score_tokens, slot, start + row, likeliest.tokens[rank])
                on_path = step.accepted.planes[ROWS, slot, depth] == row
                depth += on_path
                recycle(self.predictor.table, &contexts[row], &likeliest, self.number, on_path)
        finally:
            if contexts != few:
                free(contexts)
        return 0


@cython.final
cdef class Lookups(Source):
    """The source for a batch's `Lookup`s.

    A step indexes at most `pace` unread tokens of a request, which gets guesses once all are read.
    """

    def __init__(self, int64_t batch, Account account, int64_t pace):
        Source.__init__(self, account, "lookup")
        self.lookups, self.pace = [None] * batch, pace

    cdef int start(self, int64_t slot, Lookup lookup, list unread) except -1:
        self.remove(slot)
        self.lookups[slot], lookup.unread = lookup, unread
        self.users += 1
        self.has_rows |= lookup.shape is not None
        return 0

    cpdef remove(self, int64_t slot):
        cdef Lookup lookup = self.lookups[slot]
        if lookup is not None:
            self.lookups[slot], self.users = None, self.users - 1
            lookup.catch_up(self.pace)  # Its drafter may be kept, to learn from this request.

    cdef int prepare(self, int64_t nodes, double price) except -1:
        for lookup in self.lookups:
            if lookup is not None:
                (<Lookup>lookup).catch_up(self.pace)
        return 0

    cdef int guess(self, int64_t slot, Growth* growth) except -1:
        cdef Lookup lookup = <Lookup>self.lookups[slot]
        cdef Forecast forecast
        cdef const Candidate* candidate
        cdef int at, row = growth.nodes[growth.parent].places[self.index]
        cdef float share, best = 0, least = LEAST_PATH_CHANCE / growth.nodes[growth.parent].chance
        if lookup is None or lookup.unread:
            return 0
        if lookup.shape is not None:
            if (growth.parent and not row) or not lookup.shape[row, FIRST_CHILD]:
                return 0
            least = 0
        cdef Context context = context_after(&lookup.context, growth.nodes, growth.parent)
        lookup.predictor.predict(&context, lookup.number, &forecast)
        for at in range(forecast.size):
            best = max(best, forecast.candidates[at].chance)
        if best <= least:
            return 0
        reserve(growth, forecast.size)
        share = weigh_in(self, growth, best)
        if lookup.shape is None:
            for at in range(forecast.size):
                if forecast.candidates[at].chance > least:
                    add_candidate(self, growth, &forecast.candidates[at], share)
            return 0
        sort_by_chance(&forecast)
        row = lookup.shape[row, FIRST_CHILD]
        while row:  # A row that has no candidate is left out, with its descendants.
            if lookup.shape[row, RANK] < forecast.size:
                candidate = &forecast.candidates[lookup.shape[row, RANK]]
                reserve(growth, 1)
                add_candidate(self, growth, candidate, share).places[self.index] = row
            row = lookup.shape[row, NEXT_SIBLING]
        return 0

    cpdef learn(self, Step step):
        cdef int64_t slot, at
        cdef Lookup lookup
        for slot in range(min(len(self.lookups), step.accepted.requests)):
            if (lookup := <Lookup>self.lookups[slot]) is None or step.count_of[slot] <= 0:
                continue
            if not (self.is_resting or lookup.unread):
                lookup.learn(step, slot)
                continue
            for at in range(step.count_of[slot]):
                lookup.unread.append(step.accepted.planes[EMITTED, slot, at])


cdef Lookups ONLY_SOURCE = Lookups(1, None, 0)
ONLY_SOURCE.is_active = True
cdef Candidates ALONE = Candidates(1, [ONLY_SOURCE])


def linked_shape(topology):
    """Returns a `Topology` as `Lookup` takes it. A link of 0 stands for none."""
    parents, links = topology.parents.tolist(), np.zeros((topology.width, 3), np.int32)
    links[:, RANK] = np.minimum(topology.ranks, 2**30)
    for row in reversed(range(1, topology.width)):
        links[row, NEXT_SIBLING] = links[parents[row], FIRST_CHILD]
        links[parents[row], FIRST_CHILD] = row
    return links


cdef inline Node* add_candidate(
    Source source, Growth* growth, const Candidate* candidate, float share
) noexcept:
    cdef Node* node = add_guess(source, growth, candidate.token, share * candidate.chance)
    node.is_copied = is_copied(candidate)
    return node


cdef inline Context context_after(const Context* root, const Node* nodes, int32_t index) noexcept:
    cdef Context context
    cdef int back, depth = min(nodes[index].depth, CONTEXT_TOKENS)
    context.length, context.copied = min(root.length + depth, CONTEXT_TOKENS), root.copied << depth
    for back in range(depth):
        context.tokens[back] = nodes[index].token
        context.copied |= <unsigned int>nodes[index].is_copied << back
        index = nodes[index].parent
    for back in range(depth, CONTEXT_TOKENS):
        context.tokens[back] = root.tokens[back - depth]
    return context


cdef void sort_by_chance(Forecast* forecast) noexcept:
    cdef Candidate* candidates = forecast.candidates
    cdef Candidate moved
    cdef int at, end
    for end in range(1, forecast.size):
        moved, at = candidates[end], end
        while at and candidates[at - 1].chance < moved.chance:
            candidates[at] = candidates[at - 1]
            at -= 1
        candidates[at] = moved


cdef object view_logits(logits, int64_t width, View* values):
    owner = view_floats(logits, "logits", values)
    if values.ndim != 2 or values.shape[0] != width or values.shape[1] == 0:
        raise ValueError(f"logits must have shape ({width}, vocabulary), got {shape_of(values)}")
    return owner


cdef object view_shortlist(logits, View* values, View* tokens):
    """Copies each row's top logits and their token ids from the device to the host."""
    best, token_ids = place_of(logits, values).shortlist(logits, min(values.shape[1], FOLLOWERS))
    return view_floats(best, "logits", values), view_integers(token_ids, "logits", tokens)
