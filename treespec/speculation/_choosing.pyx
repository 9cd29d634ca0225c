"""Accepting each slot's path by its own sampling settings, on the host or on a card."""

cimport cython
from libc.stdint cimport int64_t

from treespec.capi cimport treespec_walk
from treespec.core._accepted cimport EMITTED, ROWS, Accepted
from treespec.core._arrays cimport HOST, UNBATCHED, View, indexed, null_array
from treespec.core._jobs cimport (
    TS_FLOAT64,
    TS_INT64,
    threads_for,
    ts_accept_job,
    ts_array,
    ts_line,
    ts_release_gil,
    ts_restore_gil,
    ts_sample_job,
    ts_value,
)
from treespec.core._launch cimport any_torch, launch, queue_for
from treespec.core._scan cimport max_vocabulary, sample_token
from treespec.core._tree cimport PARENTS, TOKENS, Tree, tree_fields
from treespec.core._walk cimport Stop, Visitor
from treespec.cuda._driver cimport Kernel
from treespec.drafters._table cimport FOLLOWERS
from treespec.speculation._buffers cimport Buffers, Views

import numpy as np

from treespec.core._accept import accept_greedy
from treespec.core._sampling import accept_sampled
from treespec.core._truncate import truncate

cdef Kernel SHORTLIST = Kernel("accept.shortlist")


cdef enum:
    SEED, TOP_K, TEMPERATURE, TOP_P, MIN_P, SETTINGS  # The last three hold doubles.


@cython.final
cdef class Choosing:
    def __cinit__(self, int64_t batch):
        self.words = self.settings = np.zeros((SETTINGS, batch), np.int64)
        self.settings[TOP_P].view(np.float64)[:] = 1

    cdef void set(
        self, int64_t slot, int64_t seed, double temperature, int64_t top_k, double top_p,
        double min_p,
    ) noexcept:
        self.words[SEED, slot], self.words[TOP_K, slot], self.sent_to = seed, top_k, None
        (<double*>&self.words[TEMPERATURE, slot])[0] = temperature
        (<double*>&self.words[TOP_P, slot])[0] = top_p
        (<double*>&self.words[MIN_P, slot])[0] = min_p

    cdef Filters filters(self, int64_t slot) noexcept:
        return Filters(
            (<double*>&self.words[TEMPERATURE, slot])[0], (<double*>&self.words[TOP_P, slot])[0],
            (<double*>&self.words[MIN_P, slot])[0], self.words[TOP_K, slot])

    cdef void describe(self, ts_sample_job* job, int64_t vocabulary) noexcept:
        job.walk.vocabulary, job.draft = vocabulary, null_array()
        job.seed = each(&self.words[SEED, 0], TS_INT64)
        job.top_k = each(&self.words[TOP_K, 0], TS_INT64)
        job.temperature = each(&self.words[TEMPERATURE, 0], TS_FLOAT64)
        job.top_p = each(&self.words[TOP_P, 0], TS_FLOAT64)
        job.min_p = each(&self.words[MIN_P, 0], TS_FLOAT64)

    cdef int64_t draw(self, int64_t slot, int64_t position, const ts_line* logits) noexcept:
        """The token that the slot would sample after the one at `position`, or below 0 for none."""
        cdef ts_sample_job job
        if logits.size > max_vocabulary():
            return -1
        self.describe(&job, logits.size)
        job.walk.target = ts_array(<char*>logits.data, [0, 0, logits.stride], logits.dtype)
        job.position = ts_value(NULL, 0, 0, position, 0)
        return sample_token(&job, slot, 0, 0)

    cdef bint is_greedy(self, const int64_t* limits) noexcept:
        cdef int64_t slot
        for slot in range(self.words.shape[1]):
            if limits[slot] > 0 and self.words[TEMPERATURE, slot]:
                return False
        return True

    cdef Stop on_host(
        self, Tree tree, const View* logits, const int64_t* starts, const int64_t* positions,
        const int64_t* limits, Accepted out,
    ) except *:
        """Reads only the visited rows, of the slots whose limit is above 0.

        `logits` and `starts` are as in `Step`, and must cover every real row of those slots.
        """
        cdef ts_sample_job job
        cdef Visitor visitor = Visitor(&job, 0)
        cdef Stop stop = Stop(0, 0, 0)
        cdef int64_t slot, at, count
        cdef int64_t* rows
        cdef int64_t* emitted
        job.walk.target = indexed(logits, tree.batch if logits.ndim == 3 else UNBATCHED)
        self.describe(&job, logits.shape[logits.ndim - 1])
        if job.walk.vocabulary > max_vocabulary():
            raise ValueError(
                f"logits may have at most {max_vocabulary()} tokens, got {job.walk.vocabulary}")
        job.position = each(positions, TS_INT64)
        state = ts_release_gil(<double>tree.requests * job.walk.vocabulary)
        for slot in range(tree.requests):
            rows, emitted = &out.planes[ROWS, slot, 0], &out.planes[EMITTED, slot, 0]
            count = 0
            if limits[slot] > 0:
                visitor.request = slot
                job.walk.target.data = logits.data + starts[slot] * job.walk.target.strides[1]
                count = treespec_walk(
                    &tree.planes[TOKENS, slot, 0], &tree.planes[PARENTS, slot, 0], tree.width,
                    next_token, &visitor, rows, emitted)
                if emitted[count - 1] < 0:
                    stop = Stop(slot, rows[count - 1], emitted[count - 1])
            out.totals[slot] = count
            for at in range(count, tree.width):
                rows[at] = emitted[at] = -1
        ts_restore_gil(state)
        return stop

    cdef int on_device(self, Buffers card, int64_t width, logits, bint is_greedy) except -1:
        """Accepts into the card's buffers, which must hold the step's inputs. It does not wait."""
        cdef Views views = card.at(width)
        if is_greedy:
            accept_greedy(views.tree, logits, out=views.accepted)
        else:
            if self.on_card is None or self.keywords["position"] is not card.past:
                self.on_card, self.sent_to = card.place.empty(self.settings.shape, "int64"), None
                reals = self.on_card.view(card.place.empty((0,), "float64").dtype)
                self.keywords = dict(
                    position=card.past, seed=self.on_card[SEED], top_k=self.on_card[TOP_K],
                    temperature=reals[TEMPERATURE], top_p=reals[TOP_P], min_p=reals[MIN_P])
            if self.sent_to is not card:
                card.place.write(self.on_card, self.settings)
                self.sent_to = card
            accept_sampled(views.tree, logits, out=views.accepted, **self.keywords)
        truncate(views.accepted, limit=card.remaining, out=views.accepted)
        return 0


cdef int find_shortlist(Buffers card, int64_t width, owner, const View* logits) except -1:
    """Writes each row's greatest logits to the card's outputs. `logits` is ``[B, N, V]``."""
    cdef Views views = card.at(width)
    cdef ts_accept_job job
    job.tree, job.target = tree_fields(views.tree), indexed(logits, card.batch)
    job.vocabulary, job.parts = logits.shape[2], min(logits.shape[2], <int64_t>FOLLOWERS)
    job.scratch = views.shortlist
    return launch(SHORTLIST, queue_for(views.tree, any_torch(owner)), card.batch * width,
                  threads_for(job.vocabulary, 1024), &job, sizeof(job))


cdef void view_shortlist(
    Buffers host, int64_t width, const View* logits, View* values, View* tokens
) except *:
    """Describes what `find_shortlist` wrote, once it has been copied to the host."""
    cdef int64_t count = min(logits.shape[2], <int64_t>FOLLOWERS)
    tokens.data, tokens.dtype = <char*>host.at(width).shortlist, TS_INT64
    tokens.ndim, tokens.device = 3, HOST
    tokens.shape[0], tokens.shape[1], tokens.shape[2] = host.batch, width, count
    tokens.strides[0], tokens.strides[1], tokens.strides[2] = 8 * width * count, 8 * count, 8
    values[0] = tokens[0]
    values.data, values.dtype = tokens.data + host.batch * tokens.strides[0], TS_FLOAT64


cdef inline ts_value each(const int64_t* words, int64_t dtype) noexcept nogil:
    return ts_value(<const char*>words, 8, dtype, 0, 0)


cdef int64_t next_token(void* context, int64_t row, int64_t depth) noexcept nogil:
    cdef const Visitor* visitor = <const Visitor*>context
    return sample_token(<const ts_sample_job*>visitor.job, visitor.request, row, depth)
