"""Growing each request's tree from its sources' guesses, likeliest path first.

The sources are asked only about the nodes that are taken, so a narrow tree costs little. The best
tree of any size is a prefix of the taken nodes, so nothing needs pruning.
"""

cimport cython
from libc.stdint cimport INT32_MAX, int32_t, int64_t, uint32_t
from libc.stdlib cimport calloc, free, realloc
from libc.string cimport memcpy, memset

from treespec.core._heap cimport entry, item_in, pop, push
from treespec.core._tree cimport DEPTHS, PARENTS, TOKENS, Tree, pad_tree
from treespec.drafters._source cimport MAX_SOURCES, Growth, Node, Source, reserve
from treespec.planning._calibration cimport corrected, count as count_guess

cdef float LEAST_CHANCE = 1e-30


@cython.final
cdef class Candidates:
    """With `chains`, a node gets only its likeliest child. No token reaches `vocabulary`."""

    def __cinit__(self, int64_t batch, list sources not None):
        """The `sources` guess in their order."""
        cdef Source source
        if len(sources) > MAX_SOURCES:
            raise ValueError(f"a step can have at most {MAX_SOURCES} sources")
        for index, source in enumerate(sources):
            source.index = index
        self.growths = <Growth*>calloc(batch, sizeof(Growth))
        if self.growths == NULL:
            raise MemoryError
        self.batch, self.sources, self.vocabulary, self.calibrates = batch, sources, 2**32, True

    def __dealloc__(self):
        cdef Growth* growth
        for slot in range(self.batch):
            growth = &self.growths[slot]
            free(growth.nodes)
            free(growth.taken)
            free(growth.frontier.entries)
            free(growth.end_tokens)
        free(self.growths)

    cdef int set_end_tokens(self, int64_t slot, tokens) except -1:
        """An end token needs no row, because it is emitted from its parent's logits."""
        cdef Growth* growth = &self.growths[slot]
        cdef list known = [token for token in tokens if 0 <= token < 2**32]
        memory = realloc(growth.end_tokens, (1 + len(known)) * sizeof(uint32_t))
        if memory == NULL:
            raise MemoryError
        growth.end_tokens, growth.end_count = <uint32_t*>memory, len(known)
        for at in range(len(known)):
            growth.end_tokens[at] = known[at]
        return 0

    cdef bint is_end_token(self, int64_t slot, int64_t token) noexcept:
        cdef const Growth* growth = &self.growths[slot]
        cdef int64_t at
        for at in range(growth.end_count):
            if growth.end_tokens[at] == token:
                return True
        return False

    cdef int begin(self, int64_t slot, int64_t root, int64_t max_depth) except -1:
        """Starts the slot's tree again, from its root alone."""
        cdef Growth* growth = &self.growths[slot]
        growth.count = growth.size = growth.frontier.size = 0
        reserve(growth, 1)
        memset(growth.nodes, 0, sizeof(Node))
        growth.nodes.token, growth.nodes.stated, growth.nodes.chance = root, 1, 1
        growth.count, growth.size, growth.taken[0], growth.max_depth = 1, 1, 0, max_depth
        return self.expand(slot, 0)

    cdef Node* take(self, int64_t slot) except NULL:
        """Adds the likeliest node of the frontier, which must not be empty, to the tree."""
        cdef Growth* growth = &self.growths[slot]
        cdef int32_t index = item_in(pop(&growth.frontier))
        if self.chains:
            growth.frontier.size = 0
        growth.taken[growth.size] = index
        growth.size += 1
        self.expand(slot, index)
        return &growth.nodes[index]

    cdef int expand(self, int64_t slot, int index) except -1:
        cdef Growth* growth = &self.growths[slot]
        cdef Node* child
        cdef float chance
        cdef int32_t at, bits
        cdef bint is_strict = False
        if growth.nodes[index].depth >= growth.max_depth:
            return 0
        growth.parent, growth.first, growth.weight = index, growth.count, 0
        for source in self.sources:
            if (<Source>source).is_active:
                (<Source>source).guess(slot, growth)
                is_strict |= (<Source>source).is_strict
        if is_strict:
            for source in self.sources:
                if (<Source>source).is_active:
                    (<Source>source).rule_out(slot, growth)

        cdef Node* parent = &growth.nodes[index]
        parent.children, parent.child_count = growth.first, growth.count - growth.first
        for at in range(growth.first, growth.count):
            child = &growth.nodes[at]
            if not self.calibrates or child.stated < 0:
                child.calibration = NULL
            if child.stated < 0 or child.token >= self.vocabulary:
                continue
            if self.is_end_token(slot, child.token):
                continue
            chance = child.stated = min(child.stated, <float>1)
            if child.calibration:
                chance = corrected(child.calibration, chance)
            child.parent, child.depth = index, parent.depth + 1
            child.chance = max(LEAST_CHANCE, parent.chance * chance)
            memcpy(&bits, &child.chance, sizeof(bits))  # Positive floats rise with their bits.
            push(&growth.frontier, entry(INT32_MAX - bits, at))
        return 0

    cdef void arrange(self, int64_t slot, int64_t size) noexcept:
        """Ends the growth, and puts the first `size` taken nodes in the order of their rows.

        The rows of a drafter's own tree come first, in its order. The others follow by chance.
        """
        cdef Growth* growth = &self.growths[slot]
        cdef int64_t row, place
        cdef int leader = -1
        for source in self.sources:
            if (<Source>source).is_active and (<Source>source).has_rows:
                leader = (<Source>source).index
        growth.frontier.size = 0
        for row in range(1, size if leader >= 0 else 0):
            place = growth.nodes[growth.taken[row]].places[leader]
            push(&growth.frontier, entry(place or 65536 + row, growth.taken[row]))
        for row in range(1, size):
            if leader >= 0:
                growth.taken[row] = item_in(pop(&growth.frontier))
            growth.nodes[growth.taken[row]].row = row

    cdef void write(self, int64_t slot, int64_t size, Tree tree) noexcept:
        cdef const Growth* growth = &self.growths[slot]
        cdef const Node* node
        cdef int64_t row
        self.arrange(slot, size)
        for row in range(size):
            node = &growth.nodes[growth.taken[row]]
            tree.planes[TOKENS, slot, row], tree.planes[DEPTHS, slot, row] = node.token, node.depth
            tree.planes[PARENTS, slot, row] = growth.nodes[node.parent].row
        pad_tree(tree, slot, size)

    cdef void calibrate(self, int64_t slot, const int64_t* emitted, int64_t count) noexcept:
        """Counts a hit or a miss for each child of each node on the emitted path.

        The emitted tokens show which children were right, even among those that got no row.
        """
        cdef const Growth* growth = &self.growths[slot]
        cdef const Node* node = growth.nodes
        cdef const Node* child
        cdef const Node* reached
        cdef int64_t depth, at
        for depth in range(count):
            reached = NULL
            for at in range(node.child_count):
                child = &growth.nodes[node.children + at]
                if reached == NULL and child.token == emitted[depth]:
                    reached = child
                if child.calibration:
                    count_guess(child.calibration, child.stated, child == reached)
            if reached == NULL:
                break
            node = reached
