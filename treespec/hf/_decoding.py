"""One call: the prefill, the loop, and the cache's way back."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from treespec.core._topology import Topology
from treespec.decode import _cuda_graph
from treespec.decode._devices import HOST, state_device
from treespec.decode._drafts import is_batch_drafter
from treespec.decode._graphs import warn_without_graphs
from treespec.decode._loop import Loop
from treespec.decode._protocols import State
from treespec.decode._sizing import AdaptiveSize, FixedSize
from treespec.decode._stats import Stats, Stopwatch
from treespec.decode._texts import Texts
from treespec.heads._memory import remember
from treespec.hf._draft_model import BatchModelDrafter, ModelDrafter
from treespec.hf._heads import HeadDrafter
from treespec.hf._prefill import prefill
from treespec.hf._probe import target_attention
from treespec.hf._ranks import Ranks
from treespec.hf._records import record_of
from treespec.hf._support import has_foreign_hooks
from treespec.hf._target import ModelTarget
from treespec.modeling._cache import BorrowedCache, layer_windows
from treespec.planning._timing import CostCurve


@dataclass(frozen=True, kw_only=True)
class Options:
    """treespec's own options, checked."""

    drafter: Any
    shape: Topology | None
    nodes: int | None
    seeds: list[int]  # as int64
    cuda_graph: bool | None
    stats: Stats
    ranks: Ranks


def decode(
    model: Any,
    input_ids: Tensor,
    config: Any,
    inputs: dict[str, Any],
    texts: Texts,
    options: Options,
) -> None:
    """Fills `texts`. Whatever happens, the cache in `inputs` is left usable."""
    attention, record, drafter = target_attention(model), record_of(model), options.drafter
    devices = {each.device for each in model.parameters()}
    device = state_device(model.device) if len(devices) == 1 else HOST

    def on_graph_failure(reason: str) -> None:
        if "OutOfMemoryError" not in reason:  # The next call may have room.
            record.without_graphs.add(type(options.drafter))
        warn_without_graphs(reason)

    captured = _wants_graphs(model, options) and type(drafter) not in record.without_graphs
    if captured and (obstacle := _cuda_graph.CudaGraphs.obstacle(device)):
        captured = False
        on_graph_failure(obstacle)
    # A subclass with a `start` of its own expects it to be called.
    if getattr(getattr(drafter, "start", None), "__func__", None) is ModelDrafter.start:
        drafter = BatchModelDrafter(drafter, captured)
    layers = tuple(drafter.layers) if is_batch_drafter(drafter) else ()
    sizing = (
        AdaptiveSize(record.curves.setdefault(captured, CostCurve()))
        if options.nodes is None
        else FixedSize(options.nodes)
    )

    watch, returned = Stopwatch(options.stats), inputs.get("cache")
    source = DynamicCache(config=model.config) if returned is None else returned
    output = prefill(model, input_ids, config, inputs | {"cache": source}, layers)
    mask = inputs.get("attention_mask")
    cache = BorrowedCache(source, layer_windows(model), mask)
    last = input_ids[:, -1], inputs["position_ids"][:, -1].expand(len(input_ids))
    root, position = (each.to(device, torch.long, copy=True) for each in last)
    past, remaining, seed = (
        root.new_tensor(each)
        for each in ([cache.length - 1] * len(root), texts.remaining(), options.seeds)
    )
    state = State(root, past, position, remaining, seed, None if mask is None else mask.to(device))
    head = drafter if isinstance(drafter, HeadDrafter) else None
    if head is not None:
        drafter = head._begin(cache, input_ids, options.shape, captured)
    target = ModelTarget(model, cache, state, attention, captured=captured, layers=layers)
    watch.lap("prefill")

    loop = Loop(
        target,
        state,
        drafter,
        texts,
        sizing,
        captured=captured,
        on_graph_failure=on_graph_failure,
        agree=options.ranks.agree,
        watch=watch,
    )
    goes_back = config.return_dict_in_generate or getattr(returned, "_is_user_defined", False)
    try:
        cache.release_source()
        loop.start(input_ids, output, keeps_drafter=goes_back and head is not None)
        del output  # It may hold hidden states for the whole prompt.
        loop.run()
        if goes_back:
            loop.catch_up()
            if head is not None:
                first = cache.length - input_ids.shape[1]
                remember(source, head._head, drafter.memory(), texts.sequences(input_ids), first)
    finally:
        cache.give_back(min(loop.lengths))


def _wants_graphs(model: Any, options: Options) -> bool:
    """A graph would skip a hook's Python, and a rank that fell back alone would hang the others."""
    if options.cuda_graph is None:
        return model.device.type == "cuda" and not (
            options.ranks.groups or has_foreign_hooks(model)
        )
    return options.cuda_graph
