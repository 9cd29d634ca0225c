"""Putting a batch's parts together for a model: its workspace, its drafts and its sizing."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from treespec.decode import _cuda_graph
from treespec.decode._devices import HOST, state_device
from treespec.decode._drafts import (
    BatchDrafts,
    Drafts,
    DraftsMaker,
    RequestDrafts,
    is_batch_drafter,
)
from treespec.decode._graphs import warn_without_graphs
from treespec.decode._merging import MergedDrafts
from treespec.decode._protocols import Target
from treespec.decode._sizing import AdaptiveSize, FixedSize, TimedSize, UntimedSize
from treespec.decode._slots import Slots
from treespec.decode._workspace import Workspace
from treespec.heads._draft_model import ModelDrafter, ModelDrafts
from treespec.hf._heads import HeadDrafter
from treespec.hf._options import Options
from treespec.ops._backends import MissingKernelError
from treespec.planning._timing import CostCurve, FixedCurve
from treespec.targets._cpu import CpuLayers
from treespec.targets._fingerprint import fingerprint
from treespec.targets._hooks import has_request_hooks
from treespec.targets._models import device_of, is_on_one_device, weights_in_pass
from treespec.targets._records import leased_workspace, record_of
from treespec.targets.exactness._method import Method
from treespec.targets.exactness._rounding import width_may_change_text

# The rows at which arithmetic takes as long as reading half-precision weights.
CPU_RIDGE, ACCELERATOR_RIDGE = 8, 128


def eager_workspace(model: Any) -> Workspace:
    return Workspace(state_device(device_of(model)) if is_on_one_device(model) else HOST)


@contextmanager
def workspace_for(model: Any, options: Options, setup: Hashable) -> Iterator[Workspace]:
    """For trees. `setup` is what their graphs depend on besides the model and the drafter, or None
    if no other call could use them.
    """
    eager, record, drafter = eager_workspace(model), record_of(model), options.drafter
    if not _takes_graphs(model, options, eager.device):
        yield eager
        return
    with leased_workspace(model, eager.device, (setup, _drafter_setup(options))) as workspace:
        if setup is None or options.has_users_batch_drafter:
            workspace.budget = 0  # Its graphs hold tensors that belong to this call.
        yield workspace
    if workspace.graphs.failure is MissingKernelError and not record.lacks_triton:
        record.lacks_triton = True  # The next call takes the model's own attention.
    elif workspace.graphs.failure not in (None, torch.OutOfMemoryError):
        record.without_graphs.add(type(drafter))


def _takes_graphs(model: Any, options: Options, device: torch.device) -> bool:
    wanted, without = options.cuda_graph, record_of(model).without_graphs
    if wanted is None:
        # A graph would skip a hook's Python, and a rank that fell back alone would hang the others.
        on_cuda = model.device.type == "cuda" and not torch.version.hip
        is_alone = is_on_one_device(model) and not options.ranks.groups
        wanted = on_cuda and is_alone and not has_request_hooks(model)
    if not wanted or type(options.drafter) in without:
        return False
    obstacle = _cuda_graph.CudaGraphs.obstacle(model.device if is_on_one_device(model) else device)
    if obstacle:
        without.add(type(options.drafter))
        warn_without_graphs(obstacle)
    return not obstacle


def _drafter_setup(options: Options) -> Hashable:
    drafter, shape = options.drafter, options.shape
    if type(drafter) is ModelDrafter:
        module, shape = drafter._model, drafter._topology
    elif type(drafter) is HeadDrafter:
        module = drafter._head
    else:
        return is_batch_drafter(drafter)
    return fingerprint(module), shape and (shape.parents.tobytes(), shape.ranks.tobytes())


def drafts_for(options: Options, slots: Slots, target: Target) -> Drafts:
    """A subclass of ours may have methods of its own, so it goes through the public protocols."""
    drafter = options.drafter
    if type(drafter) is HeadDrafter:
        return drafter._drafts(slots, target, options.shape, options.new_lookup)
    if type(drafter) is ModelDrafter:
        return ModelDrafts(drafter, slots)
    if isinstance(drafter, DraftsMaker):
        return drafter.drafts(slots)
    if is_batch_drafter(drafter):
        return BatchDrafts(drafter, slots)
    return RequestDrafts(drafter, slots, target.vocabulary)


def sizing_for(
    model: Any, options: Options, method: Method, kernels: CpuLayers, drafts: Drafts, captured: bool
) -> FixedSize:
    if method.name == "plain" or options.nodes is not None:
        return FixedSize(options.nodes or 0)
    on_cpu, record = device_of(model) == HOST, record_of(model)
    sizing: AdaptiveSize
    if is_timed := not width_may_change_text(model, method, kernels):
        curve = record.curves.setdefault((captured, method.name), CostCurve())
        sizing = TimedSize(curve, None if on_cpu or captured else record.sizes_met)
    else:
        weights, ridge = weights_in_pass(model), CPU_RIDGE if on_cpu else ACCELERATOR_RIDGE
        sizing = UntimedSize(FixedCurve(ridge), lambda: drafts.weights_read() / weights)
    if isinstance(drafts, MergedDrafts):
        sizing.may_rest = False  # The head rests by itself, and its cost must not stop the lookup.
        if is_timed:  # Like the curve, its accounts take several calls to learn.
            drafts.accounts = options.drafter._accounts
    return sizing
