"""Drafting with a trained head."""

import copy
import os
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from threading import Lock
from typing import Any

import torch
from torch import Tensor

from treespec.core._accepted import Accepted
from treespec.core._tree import Tree
from treespec.decode._cuda_graph import GraphPool
from treespec.decode._devices import download
from treespec.decode._protocols import Output, Prefill, State
from treespec.decode._slots import Slots
from treespec.decode._workspace import Workspace
from treespec.drafters._drafters import Merged
from treespec.drafters._protocol import Drafter
from treespec.heads._checkpoint import Checkpoint
from treespec.heads._drafting import HeadDrafts
from treespec.heads._head import Head, TargetParts
from treespec.heads._loading import (
    errors_prefixed_with,
    has_head,
    head_of,
    is_head,
    load_head,
    read_table,
)
from treespec.heads._mtp import Mtp
from treespec.heads._self_drafts import NamedLookup
from treespec.speculation._sizing import MAX_TREE_WIDTH
from treespec.targets._attention import OwnAttention
from treespec.targets._models import Obstacle, text_config
from treespec.targets._records import record_of
from treespec.targets._wrappers import unwrapped
from treespec.targets.exactness._method import attention_for_drafting

NAMED_LOOKUPS = {"self": True, "lookup": False}  # whether the model also drafts for itself
_reloading = Lock()


def load_drafter(
    name_or_folder: str | os.PathLike[str],
    model: Any,
    *,
    lookup: bool | Drafter = True,
    revision: str | None = None,
    subfolder: str | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
) -> "HeadDrafter | Drafter":
    """Loads a drafter: a folder from `train`, a trained draft head, or a Gemma 4 assistant.

    A name on the Hub may be ``owner/name@revision``, and "mtp" stands for the model's own MTP
    layers. "self" and "lookup" are as in ``drafter=``. No code from the checkpoint is run. A head
    or table that does not fit the model raises a ValueError.

    `lookup` adds a second drafter's guesses to the head's trees. True uses the folder's lookup
    table if it has one, and otherwise a new `Merged`. You may also pass a drafter, or False for
    none.
    """
    for keyword, value in ("revision", revision), ("subfolder", subfolder):
        if not isinstance(value, str | None):
            raise TypeError(f"{keyword} must be a string, got {value!r:.60}")
    if not isinstance(name_or_folder, str | os.PathLike):
        raise TypeError(f"a head's name must be a string or a path, got {name_or_folder!r:.60}")
    if not hasattr(model := unwrapped(model), "get_input_embeddings"):
        raise TypeError(f"model must be a transformers model, got {type(model).__name__}")
    has_start = callable(getattr(lookup, "start", None)) and not isinstance(lookup, type)
    if not (has_start or isinstance(lookup, bool)):
        raise TypeError(f"lookup must be True, False or a drafter, got {lookup!r:.60}")
    if not isinstance(cache_dir, str | os.PathLike | None):
        raise TypeError(f"cache_dir must be a string or a path, got {cache_dir!r:.60}")
    name = os.fspath(name_or_folder)
    origin = revision, subfolder, None if cache_dir is None else os.path.expanduser(cache_dir)
    if isinstance(name_or_folder, str) and name in NAMED_LOOKUPS:
        if lookup is False:
            raise ValueError(f'"{name}" always has a lookup, so lookup cannot be False')
        return NamedLookup(None if lookup is True else lookup, NAMED_LOOKUPS[name])
    if name_or_folder == "mtp":
        return HeadDrafter(name, partial(_load_mtp, origin), model, lookup)
    with errors_prefixed_with(name):
        checkpoint = Checkpoint(name, *origin)
        is_table_alone = not has_head(checkpoint)
        if lookup is True:
            lookup = table_for(checkpoint, model) or True
        if is_table_alone:
            if isinstance(lookup, bool):
                raise ValueError("it has a lookup table and no head, so lookup cannot be False")
            return lookup
    return HeadDrafter(name, partial(load_head, checkpoint), model, lookup)


def table_for(checkpoint: Checkpoint, model: Any) -> Merged | None:
    return read_table(checkpoint, model.name_or_path, text_config(model).vocab_size)


def _load_mtp(origin: tuple[str | None, ...], model: Any) -> Head:
    head = Mtp(model, *origin)  # Its layer has the same type as the target's.
    try:
        head.attention = attention_for_drafting(model)
    except Obstacle:  # The obstacle may concern only the target's other layers.
        head.attention = OwnAttention
    return head


def named_drafter(name: str | os.PathLike[str], model: Any) -> "HeadDrafter | Drafter":
    """As `load_drafter`, but the model caches the drafter that was last loaded by name."""
    record = record_of(model)
    key = name, os.path.abspath(name), text_config(model).vocab_size
    if (named := record.cached_head) is None or named[0] != key:
        record.cached_head = None  # Free the old head first, as two may not fit in memory.
        named = record.cached_head = key, load_drafter(name, model)
    return named[1]


def assistant_drafter(assistant: Any, model: Any) -> "HeadDrafter | None":
    """Returns a drafter for an assistant that is a head, or None if it is a standalone model."""
    if not is_head(assistant := unwrapped(assistant)):
        return None
    return HeadDrafter(type(assistant).__name__, partial(head_of, assistant), model, True)


def _fingerprint(model: Any) -> tuple[Any, ...]:
    """Returns what a head shares with its target or depends on. If this changes, it is reloaded."""
    return *TargetParts.of(model)[1:], text_config(model).vocab_size, model.dtype


class HeadDrafter:
    """A trained head as a drafter, as `load_drafter` returns it. Calls and threads may share one.

    It also implements `BatchDrafter`, so you can wrap it in a drafter of your own. Used that way,
    it serves one call at a time.
    """

    def __init__(
        self, name: str, load: Callable[[Any], Head], model: Any, lookup: bool | Drafter
    ) -> None:
        # The config identifies the model, since a drafter must not keep the model itself alive.
        self._name, self._load, self._lookup, self._config = name, load, lookup, model.config
        self._target: tuple[Any, ...] = ()
        self._follow(model)

    def _follow(self, model: Any) -> None:
        """Loads the head, or reloads it if the model's `_fingerprint` has changed."""
        if (target := _fingerprint(model)) == self._target:
            return
        # The first load needs no lock, since no other thread has this drafter yet.
        with _reloading if self._target else nullcontext():
            if target == self._target:
                return
            if model.config is not self._config:
                raise ValueError("this head was loaded for another model: call load_drafter again")
            with (
                errors_prefixed_with(self._name),
                torch.inference_mode(False),
                torch.no_grad(),
            ):
                self._head, self._target = self._load(model), target
            self._head.trial.name = f"the head {self._name}"

    def _for_copy(self, memo: dict[int, Any]) -> "HeadDrafter":
        """Returns a copy for a deep copy of the target, which shares some layers with the head."""
        memo[id(self._lookup)] = self._lookup
        return copy.deepcopy(self, memo)

    @property
    def layers(self) -> tuple[int, ...]:
        return self._head.state_layers

    def prefill(self, tokens: Tensor, output: Output, state: State) -> None:
        slots = Slots(Workspace(state.root.device, GraphPool(state.root.device)), len(tokens))
        slots.root[:], slots.past[:], slots.position[:] = download(
            state.root, state.past, state.position
        )
        prefill = Prefill(
            tokens, state.padding_mask, output, int(slots.past[0]), slots.position - 1
        )
        self._wrapped = HeadDrafts(self._head, slots, None, None)
        self._wrapped.add(slice(None), [], prefill)
        # Through `BatchDrafter` the head is not called outside the graphs, so its cache cannot grow
        # later. Reserve room for the whole answer now.
        self._wrapped.reserve(int(state.remaining.max()) + 16 * MAX_TREE_WIDTH)

    def propose(self, state: State, *, out: Tree) -> Tensor:
        return self._wrapped.draft(state, out)

    def commit(self, tree: Tree, accepted: Accepted, output: Output, state: State) -> None:
        self._wrapped.commit(tree, accepted, output, state)
