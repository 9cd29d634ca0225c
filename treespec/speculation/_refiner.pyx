"""A source that runs a near copy of the target over the other sources' guesses, pass by pass.

Each pass takes the likeliest rows that it has not yet run. So it extends the spine, tries a hedge
where it is unsure, and checks the others' guesses on the way.
"""

from libc.math cimport INFINITY, expf, logf
from libc.stdint cimport int64_t, uint32_t
from libc.stdlib cimport calloc, free

from treespec.core._arrays cimport HOST, UNBATCHED, View, indexed, shape_of, view_floats
from treespec.core._checks cimport check_device
from treespec.core._jobs cimport TS_FLOAT32, ts_array, ts_float_at, ts_line, ts_line_at
from treespec.core._scan cimport greatest
from treespec.core._tree cimport DEPTHS, PARENTS, TOKENS, Tree, pad_tree
from treespec.drafters._candidates cimport Candidates, next_chance
from treespec.drafters._source cimport Growth, Node, Source, add_guess, make_way, reserve
from treespec.planning._account cimport Account
from treespec.speculation._buffers cimport Buffers
from treespec.speculation._choosing cimport Choosing, Filters
from treespec.speculation._sizing cimport Sizing

from treespec.core._places import NUMPY


cdef enum:
    FREE_ROWS = 4   # A pass takes this many rows in about the time of one.
    SHORTLIST = 64  # the greatest logits that a sampled token is looked for among
    TRIALS = 16


cdef float BLUR = 0.35      # about how far the copy's logits are from the target's
cdef float AUTHORITY = 0.97  # its share of the chance after a row that it has run
cdef float LEAST_CHANCE = 0.03  # of a row that is worth running


cdef class Refiner(Source):
    """If it `is_forced`, it is consulted whatever its account says."""

    def __init__(self, int64_t batch, Account account not None, name):
        Source.__init__(self, account, name)
        free(self.rows)
        self.rows = <Row*>calloc(batch * MAX_ROWS, sizeof(Row))
        if self.rows == NULL:
            raise MemoryError
        self.batch, self.users, self.buffers = batch, 1, Buffers(NUMPY, batch, MAX_ROWS)

    def __dealloc__(self):
        free(self.rows)

    def is_ready(self):
        """Whether it can run. It is asked in each step that wants a pass, before the first."""
        raise NotImplementedError

    def run(self, tree, new):
        """Returns the logits after the last `new` rows of each running request's tree.

        The tree's earlier rows were run by earlier calls in this step.
        """
        raise NotImplementedError

    def noise(self, slot, depth, size):
        """Returns the ``[size]`` float32 noise by which torch will sample the token after a row at
        `depth`, or None if the request samples by its seed.
        """

    cdef int prepare(self, int64_t nodes, double price) except -1:
        self.size = 0
        return 0

    cdef int guess(self, int64_t slot, Growth* growth) except -1:
        cdef Row* rows = self.rows + slot * MAX_ROWS
        cdef Node* node = &growth.nodes[growth.parent]
        cdef int64_t at, row = 0, above = growth.nodes[node.parent].places[self.index]
        if not self.size or (node.parent and not above):
            return 0
        if growth.parent:
            row = above + 1
            while row < self.size and (rows[row].parent != above or rows[row].token != node.token):
                row += 1
            if row == self.size:
                return 0
            node.places[self.index] = row
        if rows[row].count:
            reserve(growth, GUESSES)
            make_way(self, growth, AUTHORITY)
        for at in range(rows[row].count):
            add_guess(self, growth, rows[row].tokens[at], AUTHORITY * rows[row].chances[at])
        return 0

    cdef bint refine(self, Candidates candidates, Sizing sizing, double least_gain) except -1:
        """Runs one more pass if that promises `least_gain` tokens, and returns whether it did."""
        cdef int64_t at, slot, row, count, new = 0
        cdef int64_t most = min(
            max(1, <int64_t>FREE_ROWS // sizing.live),
            min(sizing.room, <int64_t>MAX_ROWS) - self.size)
        cdef double own, gain = 0
        cdef Row* rows
        for at in range(sizing.live if most > 0 else 0):
            slot, own = sizing.running[at], 0
            rows, count = self.rows + slot * MAX_ROWS + self.size, self.pick(
                candidates, slot, most, &own)
            for row in range(count, most):  # Every request runs as many rows as the others.
                rows[row].token, rows[row].parent = candidates.growths[slot].nodes.token, 0
                rows[row].depth = self.size + row > 0
            new, gain = max(new, count), gain + sizing.weights[slot] * own
        if gain <= least_gain or not (self.size or self.is_ready()):
            return False

        cdef Tree tree = self.buffers.at(self.size + new).tree
        for slot in range(self.batch):
            tree.planes[TOKENS, slot, 0] = 0
            pad_tree(tree, slot, 1)
        for at in range(sizing.live):
            slot = sizing.running[at]
            rows, tree.totals[slot] = self.rows + slot * MAX_ROWS, tree.width
            for row in range(tree.width):
                tree.planes[TOKENS, slot, row] = rows[row].token
                tree.planes[PARENTS, slot, row] = rows[row].parent
                tree.planes[DEPTHS, slot, row] = rows[row].depth
        self.read_logits(self.run(tree, new), sizing, new)
        self.size += new
        return True

    cdef int64_t pick(
        self, Candidates candidates, int64_t slot, int64_t most, double* gain
    ) except -1:
        """Appends up to `most` rows to run, returns how many, and adds the tokens they promise.

        A row promises a sure next token. Its guess is a little less than sure, but also lets later
        passes go on from there.
        """
        cdef Growth* growth = &candidates.growths[slot]
        cdef Row* rows = self.rows + slot * MAX_ROWS
        cdef Node* node
        cdef int64_t child, at = 0, row = self.size
        cdef float best
        while row < self.size + most:
            if at == growth.size:
                if next_chance(growth) < LEAST_CHANCE or at == 2 * MAX_ROWS:
                    break
                candidates.take(slot)
            node = &growth.nodes[growth.taken[at]]
            at += 1
            if node.chance < LEAST_CHANCE:
                break
            if node.depth >= growth.max_depth or (node.places[self.index] if at > 1 else self.size):
                continue
            node.places[self.index], best = row, 0
            rows[row].token, rows[row].depth = node.token, node.depth
            rows[row].parent = growth.nodes[node.parent].places[self.index]
            for child in range(node.children, node.children + node.child_count):
                best = max(best, growth.nodes[child].chance)
            gain[0] += node.chance - best
            row += 1
        return row - self.size

    cdef int read_logits(self, logits, Sizing sizing, int64_t new) except -1:
        cdef View v
        cdef ts_line line
        cdef int64_t at, slot
        _owner = view_floats(logits, "logits", &v)
        check_device(&v, "logits", HOST)
        if v.ndim != 2 or v.shape[0] != sizing.live * new or v.shape[1] < 1:
            raise ValueError(f"a pass must give one row of logits for each, got {shape_of(&v)}")
        cdef ts_array lines = indexed(&v, UNBATCHED)
        for at in range(v.shape[0]):
            slot, line = sizing.running[at // new], ts_line_at(&lines, 0, at, v.shape[1])
            self.score(slot, self.rows + slot * MAX_ROWS + self.size + at % new, &line)
        return 0

    cdef int score(self, int64_t slot, Row* row, const ts_line* logits) except -1:
        """Guesses the token that the target will choose, with the target's own random numbers."""
        cdef Filters filters = self.choosing.filters(slot)
        cdef int64_t tokens[SHORTLIST + 1]
        cdef float scores[SHORTLIST + 1]
        cdef const float[::1] noise
        cdef int64_t size = logits.size
        cdef int64_t at, count = min(size, <int64_t>(SHORTLIST if filters.temperature else GUESSES))
        greatest(logits, count, tokens)
        row.count, scores[0] = 0, 0
        for at in range(count):
            scores[at] = ts_float_at(logits, tokens[at])
        if not -INFINITY < scores[0] < INFINITY:
            return 0
        if filters.temperature and (noise := self.noise(slot, row.depth, size)) is None:
            at = self.positions[slot] + row.depth
            count = count_draws(self.choosing, slot, at, logits, tokens, scores, count)
        else:
            if filters.temperature:
                if noise.shape[0] != size:
                    return 0
                count = count_kept(scores, count, filters)
                for at in range(count):
                    scores[at] -= filters.temperature * logf(max(noise[tokens[at]], <float>1e-30))
            blur(scores, count)
        keep_best(row, tokens, scores, count)
        return 0


cdef int64_t count_kept(const float* logits, int64_t count, Filters filters) noexcept:
    """How many of the falling `logits` pass top-k, top-p and min-p."""
    cdef float weights[SHORTLIST]
    cdef float total = 0, above = 0
    cdef int64_t at
    count = min(count, filters.top_k) if filters.top_k > 0 else count
    for at in range(count):
        weights[at] = expf((logits[at] - logits[0]) / filters.temperature)
        total += weights[at]
    for at in range(1, count):
        above += weights[at - 1]
        if above >= filters.top_p * total or weights[at] < filters.min_p:
            return at
    return count


cdef void blur(float* scores, int64_t count) noexcept:
    """Turns scores into each one's chance of being the greatest among the target's."""
    cdef float best = -INFINITY, total = 0
    cdef int64_t at
    for at in range(count):
        best = max(best, scores[at])
    for at in range(count):
        scores[at] = expf((scores[at] - best) / BLUR)
        total += scores[at]
    for at in range(count):
        scores[at] /= total


cdef int64_t count_draws(
    Choosing choosing, int64_t slot, int64_t position, const ts_line* logits, int64_t* tokens,
    float* scores, int64_t count,
) noexcept:
    """Replaces each logit by how often the request's seed draws its token from blurred logits.

    A draw goes through the tokens in the order of their ids, so they are put in that order. The
    draw from the whole row counts for several, and is appended. Returns the new count.
    """
    cdef float exact[SHORTLIST]
    cdef float blurred[SHORTLIST]
    cdef int64_t at, end, drawn, _
    cdef uint32_t state = 1
    for end in range(count):
        at, drawn = end, tokens[end]
        while at and tokens[at - 1] > drawn:
            tokens[at], exact[at] = tokens[at - 1], exact[at - 1]
            at -= 1
        tokens[at], exact[at], scores[end] = drawn, scores[end], 0
    cdef ts_line shortlist = ts_line(<char*>blurred, sizeof(float), TS_FLOAT32, count)
    for _ in range(TRIALS):
        for at in range(count):
            state = state * 1664525u + 1013904223u
            blurred[at] = exact[at] + 2 * BLUR * ((state >> 8) / <float>(1 << 23) - 1)
        if (drawn := choosing.draw(slot, position, &shortlist)) >= 0:
            scores[drawn] += 0.75 / <int>TRIALS
    tokens[count], scores[count], at = choosing.draw(slot, position, logits), 0, 0
    while tokens[at] != tokens[count]:
        at += 1
    scores[at] += 0.25 * (tokens[at] >= 0)
    return count + 1


cdef void keep_best(Row* row, const int64_t* tokens, float* chances, int64_t count) noexcept:
    cdef int64_t at, best
    while row.count < GUESSES:
        best = 0
        for at in range(count):
            best = at if chances[at] > chances[best] else best
        if not chances[best] > 0.002:
            return
        row.tokens[row.count], row.chances[row.count] = tokens[best], chances[best]
        chances[best] = 0
        row.count += 1
