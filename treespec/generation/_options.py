"""The options that treespec adds to `generate`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral
from os import PathLike
from typing import Any

from treespec.core._checks import checked_integer
from treespec.core._choices import MAX_PATHS
from treespec.core._shape import TreeShape
from treespec.core._topology import Topology, in_choice_order
from treespec.decode._drafts import DraftsMaker, is_batch_drafter
from treespec.decode._stats import Stats
from treespec.drafters._drafters import Merged, as_topology
from treespec.drafters._protocol import Drafter
from treespec.generation._ranks import Ranks
from treespec.heads._draft_model import ModelDrafter
from treespec.heads._drafter import (
    NAMED_LOOKUPS,
    HeadDrafter,
    assistant_drafter,
    load_drafter,
    named_drafter,
)
from treespec.heads._self_drafts import NamedLookup

DRAFTER_OPTIONS = "drafter", "assistant_model", "shape"
OWN_OPTIONS = (
    "drafter",
    "nodes",
    "shape",
    "seed",
    "cuda_graph",
    "row_hooks",
    "stats",
    "process_group",
)
OPTIONS = *OWN_OPTIONS, "assistant_model"  # transformers has `assistant_model` too.


@dataclass(frozen=True, kw_only=True)
class Options:
    drafter: Any
    with_copy: bool | None  # whether the model drafts for itself; None for where that pays
    shape: Topology | None
    nodes: int | None
    new_lookup: Callable[..., Drafter]  # makes the default drafter, from an optional shape
    cuda_graph: bool | None
    row_hooks: bool
    stats: Stats
    ranks: Ranks

    @property
    def has_users_batch_drafter(self) -> bool:
        """Whether the drafter is a `BatchDrafter` other than a plain `HeadDrafter`.

        Such a drafter's tensors belong to one call, which can therefore share neither slots nor
        graphs with another call.
        """
        return is_batch_drafter(self.drafter) and type(self.drafter) is not HeadDrafter


def check_names(function_name: str, options: dict[str, Any], left_out: str = "") -> None:
    known = [name for name in OPTIONS if name != left_out]
    if unknown := options.keys() - known:
        advice = "transformers' own settings go in model.generation_config"
        if (name := min(unknown)) in ("prediction", "grammar", left_out):
            advice = "give that with each request"
        raise TypeError(f"{function_name} takes {', '.join(known)}, got {name}; {advice}")


def read_options(
    model: Any,
    *,
    new_lookup: Callable[..., Drafter] = Merged,
    drafter: Any = None,
    assistant_model: Any = None,
    nodes: Any = None,
    shape: Any = None,
    cuda_graph: Any = None,
    row_hooks: Any = False,
    stats: Any = None,
    process_group: Any = None,
) -> Options:
    if stats is not None and not isinstance(stats, Stats):
        raise TypeError(f"stats must be a treespec.hf.Stats, got {type(stats).__name__}")
    if cuda_graph is not None and not isinstance(cuda_graph, bool):
        raise TypeError(f"cuda_graph must be True, False or None, got {cuda_graph!r}")
    if not isinstance(row_hooks, bool):
        raise TypeError(f"row_hooks must be True or False, got {row_hooks!r}")
    with_copy = None
    if isinstance(drafter, str) and drafter in NAMED_LOOKUPS:
        drafter = load_drafter(drafter, model)
    if isinstance(drafter, NamedLookup) and assistant_model is None:
        drafter, with_copy = drafter.lookup, drafter.with_copy
    if with_copy and shape is not None:
        raise ValueError('drafter="self" grows its own trees, so it cannot be combined with shape')
    if drafter is None and assistant_model is None:
        drafter = new_lookup(shape)
    else:
        drafter = _choose_drafter(model, drafter, assistant_model, shape)
    if nodes is None and shape is not None:
        nodes = as_topology(shape).width - 1
    return Options(
        drafter=drafter,
        with_copy=with_copy,
        shape=None if shape is None else in_choice_order(as_topology(shape)),
        nodes=None if nodes is None else checked_integer(nodes, "nodes", 0, MAX_PATHS),
        new_lookup=new_lookup,
        cuda_graph=cuda_graph,
        row_hooks=row_hooks,
        stats=stats or Stats(),
        ranks=Ranks(model, process_group),
    )


def _choose_drafter(
    model: Any, drafter: Any, assistant: Any, shape: TreeShape | Topology | None
) -> Any:
    if drafter is None:
        return assistant_drafter(assistant, model) or ModelDrafter(assistant, shape)
    if isinstance(drafter, DraftsMaker):
        return drafter
    is_name = isinstance(drafter, str | PathLike)
    if assistant is not None or not (shape is None or is_name or type(drafter) is HeadDrafter):
        raise ValueError(
            "assistant_model and shape choose a drafter, so they cannot be combined with this one"
        )
    if is_name:
        drafter = named_drafter(drafter, model)
        if shape is not None and type(drafter) is Merged:
            return drafter._variant(shape)
    if isinstance(drafter, HeadDrafter):
        drafter._follow(model)
    has_start = callable(getattr(drafter, "start", None))
    if isinstance(drafter, type) or not (has_start or is_batch_drafter(drafter)):
        raise TypeError(
            "drafter must be a head's name, or an object with a start method or with prefill, "
            f"propose and commit, got {drafter!r}"
        )
    if not has_start:
        if not isinstance(layers := getattr(drafter, "layers", None), tuple | list):
            raise TypeError(f"a BatchDrafter's layers must be a tuple, got {type(layers).__name__}")
        last = model.config.get_text_config(decoder=True).num_hidden_layers
        for layer in layers:
            checked_integer(layer, "each of a BatchDrafter's layers", -last - 1, last)
    return drafter


def read_seeds(seed: Any, batch: int | None) -> list[int] | None:
    """Returns each request's seed as a signed 64-bit number, or None if there is no seed.

    A single seed gives the requests ``seed``, ``seed + 1`` and so on. If `batch` is None, a list of
    any length is accepted.
    """
    if seed is None:
        return None
    given: Any = seed.tolist() if hasattr(seed, "tolist") else seed
    is_many = isinstance(given, Sequence) and not isinstance(given, str | bytes)
    seeds = list(given) if is_many else [given]
    for each in seeds:
        if isinstance(each, bool) or not isinstance(each, Integral):
            raise TypeError(f"seed must be an integer, or one for each request, got {each!r}")
        if not 0 <= int(each) < 2**64:
            raise ValueError(f"seed must be in 0..{2**64 - 1}, got {each}")
    if not is_many:
        seeds = [int(seeds[0]) + request for request in range(1 if batch is None else batch)]
    if batch not in (None, len(seeds)):
        raise ValueError(f"seed must be one number or one for each of {batch}, got {len(seeds)}")
    return [(int(each) + 2**63) % 2**64 - 2**63 for each in seeds]
