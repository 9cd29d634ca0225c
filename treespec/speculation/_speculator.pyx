"""The `Speculator`. Its methods with a leading underscore are for treespec's own loops."""

cimport cython
from libc.math cimport isnan
from libc.stdint cimport INT64_MAX, int64_t, uint64_t

from treespec.capi cimport treespec_find_child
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
from treespec.core._block cimport check_fits, place_like
from treespec.core._checks cimport MAX_POSITION, check_device, check_range, whole_number
from treespec.core._jobs cimport TS_MAX_TOKEN, ts_array, ts_float_at, ts_get, ts_line, ts_line_at
from treespec.core._tree cimport PARENTS, TOKENS, Tree, extent_of
from treespec.core._walk cimport Stop, unflatten
from treespec.drafters._lookup cimport Lookup, Lookups
from treespec.drafters._source cimport Source, Step
from treespec.planning._account cimport Account
from treespec.planning._curve cimport MeasuredCurve
from treespec.speculation._buffers cimport Buffers, Views
from treespec.speculation._choosing cimport Choosing, find_shortlist, view_shortlist
from treespec.speculation._known_text cimport Grammars, Padding, Prediction, Predictions
from treespec.speculation._planner cimport Planner
from treespec.speculation._refiner cimport Refiner
from treespec.speculation._sizing cimport Sizing

from time import perf_counter

import numpy as np

from treespec.core._places import NUMPY, Foreign, device_name
from treespec.drafters._drafters import Merged, PrivateLookup
from treespec.speculation._arguments import (
    Proposal,
    read_drafter,
    read_end_tokens,
    read_sampling,
    read_sizing,
)
from treespec.speculation._draftings import Draftings, reraise


cdef enum:
    ROOT, PAST, POSITION, REMAINING, STATE_FIELDS


cdef enum:
    MAX_BATCH = 65536


@cython.final
cdef class Speculator:
    """Drafts, sizes and accepts the trees of up to `batch` requests, for a loop of your own.

    `drafter` is any `Drafter`, or a lookup table's file or folder. By default each request gets
    its own `Merged`. `nodes` fixes the trees' size, and `widths` lists the only widths allowed.
    `costs` maps widths to the times of a pass, and then no clock is read. `like` gives the
    results' library and device.
    """

    cdef Planner planner
    cdef Choosing choosing
    cdef Predictions predictions
    cdef Grammars grammars
    cdef Padding padding
    cdef Source draftings
    cdef Step step
    cdef Buffers host, shown, card  # `shown` has the results that a caller gets
    cdef Views views                # of `host`, for the last step; None before the first
    cdef object drafter, on_error, shown_past
    cdef int64_t batch, pace
    cdef int64_t[:, ::1] state
    # `limits` is each slot's remaining tokens while it is in the open step, and otherwise 0.
    cdef int64_t[::1] depths, limits, counts, starts
    cdef bint is_open  # whether a step was proposed and not yet accepted
    cdef double proposed_at
    cdef set timed_widths
    cdef list errors  # from drafters' updates, for `propose` to raise
    cdef public int64_t _pause  # the cache length that no path may go past
    cdef readonly object _starts

    def __init__(
        self, batch=1, *, drafter=None, nodes=None, widths=None, costs=None, chains=False, like=None
    ):
        batch = whole_number(batch, "batch", 1, MAX_BATCH)
        if not isinstance(chains, (bool, np.bool_)):
            raise TypeError(f"chains must be True or False, got {chains!r:.60}")
        self.set_up(
            np.zeros((STATE_FIELDS, batch), np.int64), read_drafter(drafter), [], reraise,
            INT64_MAX, NUMPY if like is None else place_like(like),
            read_sizing(batch, nodes, widths, costs))
        self.planner.candidates.chains = chains
        self.errors = self.draftings.errors = []

    def add(
        self, text, *, limit=None, end_tokens=(), prediction=None, seed=0, temperature=0.0, top_k=0,
        top_p=1.0, min_p=0.0,
    ):
        """Puts a request into a free slot, and returns the slot's index.

        Your cache must hold all of `text` but its last token, which is the first root. The request
        ends after `limit` new tokens, or after one of `end_tokens`. `prediction` has tokens that
        the answer is expected to resemble. The other settings are those of `accept_sampled`.
        """
        cdef int64_t slot = 0
        self.check_ready()
        text = token_list(text, "text")
        if not text:
            raise ValueError("text must have at least one token, which is the first root")
        limit = MAX_POSITION if limit is None else whole_number(limit, "limit", 1, MAX_POSITION)
        end_tokens = token_list(read_end_tokens(end_tokens), "end_tokens")
        prediction = None if prediction is None else token_list(prediction, "prediction")
        seed, temperature, top_k, top_p, min_p = read_sampling(
            seed=seed, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
        while slot < self.batch and self.state[REMAINING, slot]:
            slot += 1
        if slot == self.batch:
            raise ValueError(f"the batch is full: each of its {self.batch} slots has a request")
        self._start(slot, text, [], end_tokens, prediction, None)
        self.choosing.set(slot, <uint64_t>seed, temperature, top_k, top_p, min_p)
        self.state[ROOT, slot], self.state[REMAINING, slot] = text[len(text) - 1], limit
        self.state[PAST, slot] = self.state[POSITION, slot] = len(text) - 1
        return slot

    def remove(self, slot):
        """Ends the request in `slot`, even between `propose` and `accept`."""
        self.check_ready()
        cdef int64_t index = whole_number(slot, "slot", 0, self.batch - 1)
        if not self.state[REMAINING, index]:
            raise ValueError(f"slot {index} has no request")
        self.free(index)

    @property
    def busy(self):
        """Whether any request is running."""
        cdef int64_t slot
        for slot in range(self.batch):
            if self.state[REMAINING, slot]:
                return True
        return False

    @property
    def costs(self):
        """The seconds of a pass at each width that has been timed, or None if none has."""
        if not self.timed_widths:
            return None
        widths = sorted(self.timed_widths | {1})
        times = self.planner.sizing.curve.estimates(self.batch * np.array(widths))
        return dict(zip(widths, times.tolist()))

    def propose(self):
        """Returns ``(tree, past)`` for the next pass. Both stay as they are until the next call.

        A free slot has a root alone, after the tokens that its last request left in the cache.
        """
        self.check_ready()
        if self.errors:
            raise self.errors.pop(0)
        cdef Sizing sizing = self.planner.sizing
        cdef int64_t live = sizing.live
        self.plan(sizing.max_width, NULL, True)
        if sizing.is_timed and sizing.live != live:  # An engine may skip its free slots.
            (<MeasuredCurve>sizing.curve).expect_change(0.3)
        cdef Views shown = self.shown.at(self.views.tree.width)
        if shown.tree.device != HOST:
            self.shown.place.write(shown.inputs, self.views.inputs)
        elif not shown.tree.is_numpy:
            shown.tree.mark_fields_written()
        past = self.shown_past
        if past is None:
            past = self.shown.place.export(self.shown.past.copy())
        self.proposed_at = perf_counter() if sizing.is_timed else 0
        return tuple.__new__(Proposal, (shown.tree, past))

    def accept(self, logits):
        """Accepts each request's path by the logits, ``[B, N, V]`` or ``[B * N, V]``, and learns.

        Returns an `Accepted`, which stays as it is until the next call. A request that reaches its
        limit or an end token gives up its slot.
        """
        cdef View v
        cdef Stop stop
        self.check_open("accept")
        owner = self.view_logits(logits, &v)
        if v.device == HOST:
            stop = self.choosing.on_host(
                self.views.tree, &v, self.first_rows(&v), &self.state[POSITION, 0],
                &self.limits[0], self.views.accepted)
            if stop.token < 0:
                raise ValueError(
                    f"logits[{stop.request}, {stop.row}] must have a finite maximum, "
                    "got NaN, +inf, or only -inf")
        return self.finish(logits, owner, &v, v.device != HOST)

    def update(self, tokens, logits=None):
        """As `accept`, for an engine that accepts by its own rule.

        `tokens` has a list for each slot: the tokens of a path down its tree, and then one more.
        With `logits`, the drafter also learns from the rows that were not accepted.
        """
        cdef View v
        cdef int64_t slot
        self.check_open("update")
        tokens = tokens.tolist() if hasattr(tokens, "tolist") else tokens
        if not isinstance(tokens, (list, tuple)):
            raise TypeError(f"tokens must be a list of lists, got {type(tokens).__name__}")
        if len(tokens) != self.batch:
            raise ValueError(
                f"tokens must have a list for each of {self.batch} slots, got {len(tokens)}")
        owner = None if logits is None else self.view_logits(logits, &v)
        for slot in range(self.batch):
            path = token_list(tokens[slot], "each slot's tokens")
            if path and not self.limits[slot]:
                raise ValueError(f"tokens[{slot}] must be empty, as that slot is not in this step")
            if not self._follow(slot, path):
                raise ValueError(
                    f"tokens[{slot}] must be a path down the slot's tree and one token more, "
                    f"got {path!r:.60}")
        return self.finish(logits, owner, NULL if logits is None else &v, False)

    cdef int check_ready(self) except -1:
        if self.planner is None:
            raise TypeError("this Speculator was never initialised")
        return 0

    cdef int check_open(self, str method) except -1:
        if not self.is_open:
            raise ValueError(f"{method} needs a tree: call propose before each {method}")
        return 0

    cdef object view_logits(self, logits, View* v):
        cdef Tree tree = self.views.tree
        owner = view_floats(logits, "logits", v)
        if self.shown.place.device != HOST and v.device != self.shown.place.device:
            raise ValueError(
                f"logits must be on {device_name(self.shown.place.device)}, as `like` is, "
                f"got {device_name(v.device)}")
        shape = shape_of(v) if v.ndim == 2 and v.shape[0] != self.batch * tree.width else None
        unflatten(tree, v, 2)
        if (
            v.ndim != 3 or v.shape[0] != self.batch or v.shape[1] != tree.width
            or not 0 < v.shape[2] <= TS_MAX_TOKEN + 1
        ):
            raise ValueError(
                f"logits must have shape ({self.batch}, {tree.width}, vocabulary) or "
                f"({self.batch * tree.width}, vocabulary), got {shape or shape_of(v)}")
        return owner

    cdef const int64_t* first_rows(self, const View* logits) noexcept:
        if logits != NULL and logits.ndim == 3:
            self.starts[:] = 0
        return &self.starts[0]

    cdef object finish(self, logits, owner, const View* v, bint accepts_on_card):
        """Ends a step whose paths are on the host, unless it `accepts_on_card`."""
        cdef View values, tokens
        cdef int64_t slot, width = self.views.tree.width
        cdef bint is_changed = not accepts_on_card
        cdef Views shown = self.shown.at(width)
        if v != NULL and v.device != HOST:
            self.ask_card(logits, owner, v, accepts_on_card)
            view_shortlist(self.host, width, v, &values, &tokens)
            self.step.show(&values, &tokens)
        else:
            self.step.show(v, NULL)
        cdef double seconds = perf_counter() - self.proposed_at if self.proposed_at else -1
        for slot in range(self.batch):
            is_changed |= self.cut(slot)
        if is_changed and shown.accepted.device != HOST:
            self.shown.place.write(shown.accepted.storage, self.views.accepted.storage)
        elif shown.accepted.device == HOST and not shown.accepted.is_numpy:
            shown.accepted.mark_fields_written()
        if v != NULL:
            self.planner.candidates.vocabulary = v.shape[2]
            self.first_rows(v)
            if self.draftings.users and len(logits.shape) == 2:
                logits = logits.reshape(self.batch, width, -1)
        self.learn(self.views.accepted, logits)
        for slot in range(self.batch):
            if self.counts[slot] and (
                not self.state[REMAINING, slot]
                or self.planner.candidates.is_end_token(slot, self.state[ROOT, slot])
            ):
                self.free(slot)
        if self.planner.settle(seconds, None):
            self.timed_widths.add(width)
        return shown.accepted

    cdef int ask_card(self, logits, owner, const View* v, bint accepts) except -1:
        """Fetches each row's greatest logits, and the paths if the card `accepts`, in one wait."""
        cdef int64_t width = self.views.tree.width
        cdef Buffers card = self.shown
        if card.place.device == HOST:
            place = place_of(logits, v)
            if self.card is None or self.card.place is not place:
                self.card = Buffers(place, self.batch, self.planner.sizing.max_width)
            card = self.card
            card.place.write(card.at(width).inputs, self.views.inputs)
        cdef Views views = card.at(width)
        if accepts:
            self.choosing.on_device(card, width, logits, self.choosing.is_greedy(&self.limits[0]))
        else:
            card.place.write(views.accepted.storage, self.views.accepted.storage)
        find_shortlist(card, width, owner, v)
        card.place.read(views.outputs, self.views.outputs)
        return 0

    cdef bint cut(self, int64_t slot) noexcept:
        """Ends the slot's path at its limit or first end token. Returns whether that changed it."""
        cdef Accepted path = self.views.accepted
        cdef int64_t at, count = 0, found = min(path.totals[slot], path.width)
        while count < min(found, self.limits[slot]):
            count += 1
            if self.planner.candidates.is_end_token(slot, path.planes[EMITTED, slot, count - 1]):
                break
        for at in range(count, found):
            path.planes[ROWS, slot, at] = path.planes[EMITTED, slot, at] = -1
        self.counts[slot] = path.totals[slot] = count
        return count != found

    cdef int free(self, int64_t slot) except -1:
        self.state[REMAINING, slot] = 0
        self._stop(slot)
        return 0

    cdef int set_up(
        self, state, drafter, list sources, on_error, int64_t pace, place, Sizing sizing
    ) except -1:
        if self.planner is not None:
            raise TypeError("a Speculator cannot be initialised twice")
        cdef int64_t batch = state.shape[1]
        self.state, self.drafter, self.on_error, self.pace = state, drafter, on_error, pace
        self.allocate(place, batch, sizing.max_width)
        self.step, self.choosing, self.timed_widths = Step(), Choosing(batch), set()
        depths, limits, self.step.counts, self._starts = np.zeros((4, batch), np.int64)
        self.depths, self.limits = depths, limits
        self.counts, self.starts = self.step.counts, self._starts
        self.step.starts, self._pause = self._starts, MAX_POSITION
        self.step.count_of, self.step.start_of = &self.counts[0], &self.starts[0]
        self.draftings = Draftings(state[REMAINING], on_error)
        self.grammars, self.padding = Grammars(batch, Account()), Padding(batch, None, None)
        self.predictions = Predictions(batch, Account(), "prediction")
        for source in sources:
            if isinstance(source, Refiner):
                (<Refiner>source).choosing = self.choosing
                (<Refiner>source).positions = &self.state[POSITION, 0]
        self.planner = Planner(
            batch, Lookups(batch, Account(), pace), [self.draftings, *sources],
            [self.grammars, self.predictions], self.padding)
        self.planner.sizing, self.batch = sizing, batch
        return 0

    cdef int allocate(self, place, int64_t batch, int64_t max_width) except -1:
        self.host = self.shown = Buffers(NUMPY, batch, max_width)
        if place is not NUMPY:
            shared = self.host if place.device == HOST else None
            self.shown = Buffers(place, batch, max_width, shared)
        self.shown_past = None if isinstance(place, Foreign) else place.export(self.shown.past)
        return 0

    cdef int plan(self, int64_t room, const int64_t* reach, bint may_draft) except -1:
        cdef Planner planner = self.planner
        cdef int64_t slot, size, start = 0
        self.is_open = False
        for slot in range(self.batch):
            self.host.words[slot] = self.state[PAST, slot]
            self.host.words[self.batch + slot] = self.limits[slot] = self.state[REMAINING, slot]
            self.depths[slot] = min(
                self.limits[slot], self._pause - self.state[PAST, slot],
                reach[slot] if reach else INT64_MAX) - 1
        planner.sizing.start_step(&self.limits[0], room)
        planner.plan(&self.state[ROOT, 0], &self.depths[0], may_draft)
        self.views = self.host.at(planner.size.width)
        cdef bint is_packed = planner.size.rows < self.batch * planner.size.width
        for slot in range(self.batch):
            size = 1 + planner.sizing.budgets[slot]
            planner.candidates.write(slot, size, self.views.tree)
            self.starts[slot] = start
            start += size * (self.limits[slot] > 0) if is_packed else planner.size.width
        self.is_open = True
        return 0

    cdef int learn(self, Accepted accepted, logits) except -1:
        """Advances each slot by its entry of `counts`, and lets the sources learn."""
        cdef Step step = self.step
        cdef int64_t slot, count
        step.tree, step.accepted, step.logits = self.views.tree, accepted, logits
        for slot in range(self.batch):
            if (count := self.counts[slot]) > 0:
                self.state[ROOT, slot] = accepted.planes[EMITTED, slot, count - 1]
                self.state[PAST, slot] += count
                self.state[POSITION, slot] += count
                self.state[REMAINING, slot] -= count
        self.is_open = False
        try:
            self.planner.learn(step)
        finally:
            step.logits = None
            step.show(NULL, NULL)
        return 0

    @staticmethod
    def _for_loop(
        state, drafter, list sources, Sizing sizing not None, on_error=reraise, like=None,
        pace=INT64_MAX,
    ):
        """A Speculator whose caller keeps its slots.

        `state`, ``[4 or more, B]``, has each slot's root, past, position and remaining tokens. The
        caller fills in a new request's, and each step advances them. `drafter` may be None, and
        `sources` draft after it. If it raises, `on_error` gets the slot and the error. A step
        indexes at most `pace` tokens of a request for a `Merged`.
        """
        cdef Speculator made = Speculator.__new__(Speculator)
        made.set_up(
            state, drafter, sources, on_error, pace, NUMPY if like is None else place_like(like),
            sizing)
        return made

    def _configure(self, Sizing sizing not None, vocabulary, bint chains, bint calibrates=True):
        if sizing.batch != self.batch:
            raise ValueError("this sizing is for another batch")
        if sizing.max_width > self.planner.sizing.max_width:
            self.allocate(self.shown.place, self.batch, sizing.max_width)
        self.is_open = False
        self.planner.sizing, self.planner.candidates.vocabulary = sizing, vocabulary
        self.planner.candidates.chains, self.planner.candidates.calibrates = chains, calibrates

    cpdef _start(self, int64_t slot, list text, list answer, end_tokens, prediction, grammar):
        """Starts a request. `answer` is the end of its `text`, and its caller keeps it growing."""
        cdef Prediction followed = None if not prediction else Prediction(prediction)
        cdef int64_t token
        self._stop(slot)
        if self.drafter is not None:
            is_paced = type(self.drafter) in (Merged, PrivateLookup) and len(text) > self.pace
            try:
                drafting = self.drafter.start(text[:self.pace] if is_paced else text)
            except Exception as error:
                return self.on_error(slot, error)
            if type(drafting) is Lookup:
                self.planner.lookups.start(slot, drafting, text[self.pace:] if is_paced else [])
            else:
                self.draftings.start(slot, drafting)
        for token in answer if followed is not None else ():
            followed.follow(&token, 1)
        self.planner.candidates.set_end_tokens(slot, end_tokens)
        self.predictions.start(slot, followed)
        self.grammars.start(slot, None if grammar is None else (grammar, answer, {}))

    cpdef _stop(self, int64_t slot, pad=None):
        """Ends the slot's drafting. With a `pad` token, it gets chains of that from now on."""
        whole_number(slot, "slot", 0, self.batch - 1)
        for source in self.planner.candidates.sources:
            (<Source>source).remove(slot)
        self.planner.candidates.set_end_tokens(slot, ())
        self.padding.start(slot, pad)
        self.limits[slot] = 0

    def _set_sampling(self, slot, seed, temperature, top_k, top_p, min_p):
        slot = whole_number(slot, "slot", 0, self.batch - 1)
        self.choosing.set(slot, seed, temperature, top_k, top_p, min_p)

    def _plan(self, int64_t room, reach=None, bint may_draft=True):
        """Returns the next trees on the host, the same in the library of `like`, and the rows.

        No tree is wider than `room`, and no slot caches more than its `reach` in this pass.
        """
        cdef const int64_t[::1] checked = reach
        if room < 1 or (reach is not None and len(checked) != self.batch):
            raise ValueError("room must be at least 1, and reach have an entry for each slot")
        self.plan(room, <int64_t*>NULL if reach is None else <int64_t*>&checked[0], may_draft)
        return self.views.tree, self.shown.at(self.views.tree.width).tree, self.planner.size.rows

    def _choose(self, logits):
        """Accepts by ``[rows, V]`` logits on the host.

        Returns the paths twice, as `_plan` does trees, and whether any of their rows must move in
        the cache. Returns None if a visited row is no distribution, or if any row has a NaN.
        """
        cdef View v
        cdef ts_line line
        cdef int64_t slot, row
        self.check_open("accept")
        _owner = view_floats(logits, "logits", &v)
        check_device(&v, "logits", HOST)
        if v.ndim != 2 or v.shape[0] != self.planner.size.rows or v.shape[1] < 1:
            raise ValueError(f"logits must have one row for each of the pass, got {shape_of(&v)}")
        cdef ts_array rows = indexed(&v, UNBATCHED)
        for row in range(v.shape[0]):  # A NaN in a row's hidden state reaches all of its logits.
            line = ts_line_at(&rows, 0, row, 1)
            if isnan(ts_float_at(&line, 0)):
                return None
        if self.choosing.on_host(
            self.views.tree, &v, &self.starts[0], &self.state[POSITION, 0], &self.limits[0],
            self.views.accepted,
        ).token < 0:
            return None
        cdef Accepted paths = self.views.accepted
        cdef bint moves = False
        for slot in range(self.batch):
            row = paths.totals[slot] - 1
            moves |= row > 0 and paths.planes[ROWS, slot, row] != row
        return paths, self.shown.at(paths.width).accepted, moves

    cpdef bint _follow(self, int64_t slot, list tokens) except -1:
        """Writes the path that emits `tokens`. If there is none, the path is empty."""
        cdef Tree tree = self.views.tree
        cdef Accepted path = self.views.accepted
        cdef int64_t at, row = 0, count = 0
        whole_number(slot, "slot", 0, self.batch - 1)
        while count < min(len(tokens), tree.width) and row >= 0:
            path.planes[ROWS, slot, count], path.planes[EMITTED, slot, count] = row, tokens[count]
            row = treespec_find_child(
                &tree.planes[TOKENS, slot, 0], &tree.planes[PARENTS, slot, 0], tree.width, row,
                tokens[count])
            count += 1
        path.totals[slot] = count = count if count == len(tokens) else 0
        for at in range(count, tree.width):
            path.planes[ROWS, slot, at] = path.planes[EMITTED, slot, at] = -1
        return count == len(tokens)

    @property
    def _paths(self):
        """A buffer for the step's paths, which `_follow` writes to."""
        return self.views.accepted

    @property
    def _reads_logits(self):
        return self.planner.lookups.users > 0

    @property
    def _has_draftings(self):
        return self.draftings.users > 0

    def _learn(self, accepted, list counts, logits, top_logits=None, top_tokens=None):
        """Advances each slot by its count of the path's tokens, and lets the sources learn.

        `logits` are laid out by `_starts`. If they are not on the host, the lookup needs each
        row's greatest, on the host.
        """
        cdef Accepted paths = as_accepted(accepted, "accepted")
        cdef View values, tokens
        cdef int64_t slot
        self.check_open("learn")
        check_fits(paths, "accepted", extent_of(self.views.tree))
        if counts is not None and len(counts) != self.batch:
            raise ValueError("counts must have an entry for each slot")
        for slot in range(self.batch):
            self.counts[slot] = paths.totals[slot] if counts is None else counts[slot]
            if not 0 <= self.counts[slot] <= paths.width or self.starts[slot] < 0:
                raise ValueError(f"slot {slot} has no {self.counts[slot]} tokens to emit")
        if self.planner.lookups.users:
            _owners = view_floats(logits if top_logits is None else top_logits, "logits", &values)
            check_device(&values, "logits", HOST)
            if top_tokens is not None:
                _owners = _owners, view_integers(top_tokens, "top_tokens", &tokens)
            if values.ndim != 2 or (
                top_tokens is not None and shape_of(&tokens) != shape_of(&values)
            ):
                raise ValueError("the logits and their tokens must be [rows, columns]")
            self.step.show(&values, NULL if top_tokens is None else &tokens)
        self.learn(paths, logits)

    def _count_sources(self, dict counts not None):
        """Adds 1 to the entry of each source that drafted for the last step."""
        cdef Source source
        for source in self.planner.candidates.sources:
            if source.is_active and source.name is not None:
                counts[source.name] = counts.get(source.name, 0) + 1

    def _settle(self, double seconds, agree=None):
        """See `Planner.settle`."""
        self.planner.settle(seconds, agree)


cdef list token_list(given, str name):
    cdef View v
    if type(given) is list and all(
        [type(each) is int and 0 <= each <= TS_MAX_TOKEN for each in <list>given]
    ):
        return given
    if isinstance(given, (tuple, range)) and not given:
        return []
    owner = view_integers(given, name, &v)
    if v.ndim != 1:
        raise ValueError(f"{name} must be a flat list of tokens, got shape {shape_of(&v)}")
    if v.device != HOST:
        return token_list(place_of(given, &v).download(owner), name)
    check_range(&v, name, UNBATCHED, 0, TS_MAX_TOKEN, "a token")
    cdef ts_array tokens = indexed(&v, UNBATCHED)
    return [ts_get(&tokens, 0, at, 0) for at in range(v.shape[0])]
