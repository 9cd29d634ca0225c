"""The memory of a `Speculator`'s steps in one library and on one device.

All widths share it, so it never moves. What a card needs for a step is one run of words, and so is
what it gives back:

    inputs:  past [B], remaining [B], the tree
    outputs: the accepted paths, the tokens of each row's greatest logits, those logits as doubles
"""

cimport cython
from libc.stdint cimport int64_t

from treespec.core._accepted cimport ACCEPTED_PLANES, Accepted
from treespec.core._arrays cimport HOST, View, view_any
from treespec.core._tree cimport TREE_PLANES, Tree
from treespec.drafters._table cimport FOLLOWERS

from treespec.core._places import NUMPY


@cython.final
cdef class Views:
    """The buffers, as they are laid out for one width."""


@cython.final
cdef class Buffers:
    def __cinit__(self, place, int64_t batch, int64_t max_width, Buffers shared=None):
        """Another library on the host uses the memory of `shared`."""
        cdef View v
        holder = NUMPY if place.device == HOST else place
        self.place, self.batch, self.views = place, batch, {}
        if shared is None:
            self.inputs = holder.empty((input_words(batch, max_width),), "int64")
            self.outputs = holder.empty((output_words(batch, max_width),), "int64")
        else:
            self.inputs, self.outputs = shared.inputs, shared.outputs
        view_any(self.inputs, "inputs", &v)
        self.words, self.past = <int64_t*>v.data, self.inputs[:batch]
        self.remaining = self.inputs[batch:2 * batch]

    cdef Views at(self, int64_t width):
        if (known := self.views.get(width)) is not None:
            return known
        cdef Views views = Views()
        cdef int64_t words = self.batch * (ACCEPTED_PLANES * width + 1)
        views.inputs = self.inputs[:input_words(self.batch, width)]
        views.outputs = self.outputs[:output_words(self.batch, width)]
        views.tree, views.accepted = Tree.__new__(Tree), Accepted.__new__(Accepted)
        views.tree.adopt(self.place, views.inputs[2 * self.batch:], self.batch, width, TREE_PLANES)
        views.accepted.adopt(self.place, views.outputs[:words], self.batch, width, ACCEPTED_PLANES)
        views.shortlist = views.accepted.data + words
        self.views[width] = views
        return views


cdef int64_t input_words(int64_t batch, int64_t width) noexcept:
    return batch * (3 + TREE_PLANES * width)


cdef int64_t output_words(int64_t batch, int64_t width) noexcept:
    return batch * (1 + (ACCEPTED_PLANES + 2 * FOLLOWERS) * width)
