"""Drafting with a trained head."""

import copy
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer
from transformers.utils.hub import cached_file

from treespec.core._accepted import Accepted
from treespec.core._topology import Topology
from treespec.core._tree import Tree
from treespec.decode._devices import download
from treespec.decode._drafts import Drafts, RequestDrafts
from treespec.decode._merging import HeadAccounts, MergedDrafts
from treespec.decode._protocols import Output, Prefill, State, Target
from treespec.decode._sizing import WIDEST
from treespec.decode._slots import Slots
from treespec.decode._workspace import Workspace
from treespec.drafters._drafters import Merged
from treespec.drafters._protocol import Drafter
from treespec.heads._checkpoint import Checkpoint
from treespec.heads._drafting import HeadDrafts
from treespec.heads._head import Head
from treespec.heads._loading import head_of, load_head, naming
from treespec.heads._mtp import Mtp
from treespec.targets._attention import OwnAttention
from treespec.targets._hooks import muted
from treespec.targets._models import Obstacle, device_of, text_config
from treespec.targets._records import record_of
from treespec.targets._wrappers import unwrapped
from treespec.targets.exactness._method import attention_for_drafting

TABLE_FILE = "lookup.safetensors"


def load_drafter(
    name_or_folder: str | os.PathLike[str], model: Any, *, lookup: bool | Drafter = True
) -> "HeadDrafter | Drafter":
    """Loads a folder from `train`, an EAGLE-3, DFlash or DSpark head, or a Gemma 4 assistant.

    The name "mtp" stands for the model's own MTP layers. With `lookup`, each call's trees also hold
    the guesses of the folder's primed table or a new `Merged`, or of the drafter that is given. A
    head or table that does not fit the model is a ValueError. No code from the checkpoint is run.
    """
    if not isinstance(name_or_folder, str | os.PathLike):
        raise TypeError(f"a head's name must be a string or a path, got {name_or_folder!r:.60}")
    if not hasattr(model := unwrapped(model), "get_input_embeddings"):
        raise TypeError(f"model must be a transformers model, got {type(model).__name__}")
    has_start = callable(getattr(lookup, "start", None)) and not isinstance(lookup, type)
    if not (has_start or isinstance(lookup, bool)):
        raise TypeError(f"lookup must be True, False or a drafter, got {lookup!r:.60}")
    name = os.fspath(name_or_folder)
    with naming(name), torch.inference_mode(False), torch.no_grad(), muted(model):
        if name_or_folder == "mtp":
            head: Head = Mtp(model)  # Its layer is of the target's kind.
            try:
                head.attention = attention_for_drafting(model)
            except Obstacle:  # It may be about the target's other layers.
                head.attention = OwnAttention
        else:
            checkpoint = Checkpoint(os.path.expanduser(name))
            table_file = checkpoint.file(TABLE_FILE)
            if table_file and lookup is True:
                lookup = read_table(table_file, model)
            if table_file and not checkpoint.file("config.json"):
                if isinstance(lookup, bool):
                    raise ValueError("it has a lookup table and no head, so lookup cannot be False")
                return lookup
            head = load_head(checkpoint.name, model)
    return HeadDrafter(head, model, lookup)


def read_table(path: Path, model: Any) -> Merged:
    table, vocabulary = Merged.load(path, _tokenizer_of(model)), text_config(model).vocab_size
    if (last := table._last_token) >= vocabulary:
        raise ValueError(
            f"its table has the token {last}, so it is not for this tokenizer of {vocabulary}"
        )
    return table


def _tokenizer_of(model: Any) -> Any:
    """The one that was saved with the model, if that is on this machine."""
    with suppress(OSError, ValueError, ImportError):
        if cached_file(model.name_or_path, "tokenizer_config.json", local_files_only=True):
            options = {"local_files_only": True, "trust_remote_code": False}
            return AutoTokenizer.from_pretrained(model.name_or_path, **options)
    return None


def named_drafter(name: str | os.PathLike[str], model: Any) -> "HeadDrafter | Drafter":
    """A model keeps the last head that was named for it."""
    record = record_of(model)
    key = name, os.path.abspath(name), _fingerprint(model)
    if (named := record.named_head) is None or named[0] != key:
        record.named_head = None  # Two heads may not fit.
        named = record.named_head = key, load_drafter(name, model)
    return named[1]


def assistant_drafter(assistant: Any, model: Any) -> "HeadDrafter | None":
    """None for an assistant that is a model of its own, and no head."""
    with naming(type(assistant).__name__):
        head = head_of(unwrapped(assistant), model)
    return None if head is None else HeadDrafter(head, model, True)


def _fingerprint(model: Any) -> tuple[Any, ...]:
    return model.get_input_embeddings(), device_of(model), model.dtype


class HeadDrafter:
    """What `load_drafter` gives. Calls and threads may share one.

    It is also a `BatchDrafter`, for one call at a time, should you wrap it in your own.
    """

    def __init__(self, head: Head, model: Any, lookup: bool | Drafter) -> None:
        self._head, self._lookup, self._target = head, lookup, _fingerprint(model)
        self._accounts = HeadAccounts()

    def _for_copy(self, memo: dict[int, Any]) -> "HeadDrafter":
        """For a deep copy of the target, some of whose layers a head shares."""
        memo[id(self._lookup)] = self._lookup
        return copy.deepcopy(self, memo)

    @property
    def layers(self) -> tuple[int, ...]:
        return self._head.reads

    def prefill(self, tokens: Tensor, output: Output, state: State) -> None:
        slots = Slots(Workspace(state.root.device, captured=True), len(tokens))
        slots.root[:], slots.past[:], slots.position[:] = download(
            state.root, state.past, state.position
        )
        prefill = Prefill(
            tokens, state.padding_mask, output, int(slots.past[0]), slots.position - 1
        )
        self._wrapped = HeadDrafts(self._head, slots, None, None)
        self._wrapped.add(slice(None), [], prefill)
        # A wrapper gives it no turn between steps, so its cache cannot grow later.
        self._wrapped.reserve(int(state.remaining.max()) + 16 * WIDEST)

    def propose(self, state: State, *, out: Tree) -> Tensor:
        return self._wrapped.draft(state, out)

    def commit(self, tree: Tree, accepted: Accepted, output: Output, state: State) -> None:
        self._wrapped.commit(tree, accepted, output, state)

    def _check_target(self, model: Any) -> None:
        if _fingerprint(model) != self._target:
            raise ValueError(
                "this head was loaded for another model, device or dtype: call load_drafter again"
            )

    def _drafts(
        self,
        slots: Slots,
        target: Target,
        shape: Topology | None,
        new_lookup: Callable[[], Drafter],
    ) -> Drafts:
        head = HeadDrafts(self._head, slots, shape, getattr(target, "cache", None))
        if self._lookup is False or shape is not None:
            return head
        lookup = new_lookup() if self._lookup is True else self._lookup
        return MergedDrafts(head, RequestDrafts(lookup, slots, target.vocabulary))
