"""Building the parts of a `Batch` for a model: its workspace, its drafts and its sizing."""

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
from treespec.planning._timing import CostCurve
from treespec.targets._fingerprint import fingerprint
from treespec.targets._hooks import has_request_hooks
from treespec.targets._models import device_of, is_on_one_device
from treespec.targets._pricing import roofline_of_model
from treespec.targets._records import record_of
from treespec.targets.exactness._method import Method
from treespec.targets.exactness._rounding import width_may_change_text


def eager_workspace(model: Any) -> Workspace:
    return Workspace(state_device(device_of(model)) if is_on_one_device(model) else HOST)


@contextmanager
def workspace_for(model: Any, options: Options, setup: Hashable) -> Iterator[Workspace]:
    """Provides a workspace for decoding with trees, with CUDA graphs if they can be used.

    `setup` is what the graphs depend on besides the model and the drafter. It is None if no other
    call could reuse them.
    """
    eager, record, drafter = eager_workspace(model), record_of(model), options.drafter
    if not _takes_graphs(model, options, eager.device):
        yield eager
        return
    key, version = (setup, _drafter_setup(options)), fingerprint(model)
    with record.keeper.lend(eager.device, version, key, is_training=model.training) as workspace:
        if setup is None or options.has_users_batch_drafter:
            workspace.budget = 0  # Do not keep it: its graphs use tensors that belong to this call.
        yield workspace
    if workspace.graphs.failure is MissingKernelError and not record.lacks_triton:
        record.lacks_triton = True  # The next call uses the model's own attention.
    elif workspace.graphs.failure not in (None, torch.OutOfMemoryError):
        record.without_graphs.add(type(drafter))


def _takes_graphs(model: Any, options: Options, device: torch.device) -> bool:
    wanted, without = options.cuda_graph, record_of(model).without_graphs
    if wanted is None:
        # A replay would skip the Python code of hooks. With several ranks, one that fell back to
        # eager steps on its own would hang the others.
        on_cuda = model.device.type == "cuda" and not torch.version.hip
        is_alone = is_on_one_device(model) and not options.ranks.groups
        wanted = on_cuda and is_alone and not has_request_hooks(model)
    if not wanted or type(options.drafter) in without:
        return False
    obstacle = _cuda_graph.obstacle(model.device if is_on_one_device(model) else device)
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
    """Wraps the drafter as the loop's `Drafts`.

    A subclass of `HeadDrafter` or `ModelDrafter` may override methods, so only those exact types
    bypass the public protocols.
    """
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
    model: Any, options: Options, method: Method, target: Target, drafts: Drafts, captured: bool
) -> FixedSize:
    if method.name == "plain" or options.nodes is not None:
        return FixedSize(options.nodes or 0)
    on_cpu, record = device_of(model) == HOST, record_of(model)
    sizing: AdaptiveSize
    if is_timed := not width_may_change_text(model, target):
        curve = record.curves.setdefault((captured, method.name), CostCurve())
        sizing = TimedSize(curve, None if on_cpu or captured else record.sizes_met)
    else:
        sizing = UntimedSize(roofline_of_model(model, captured), drafts.last_cost)
    if isinstance(drafts, MergedDrafts):
        # `MergedDrafts` rests the head by itself, and the head's cost must not pause the lookup.
        sizing.may_rest = False
        if is_timed:
            # Like the cost curve, the accounts take several calls to learn, so calls share them.
            drafts.accounts = options.drafter._accounts
    return sizing
