"""Building the parts of a `Batch` for a model: its workspace, its drafts and its sizing."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from treespec.decode import _cuda_graph
from treespec.decode._devices import HOST, state_device
from treespec.decode._drafts import AdaptedDrafts, Drafts, DraftsMaker, is_batch_drafter
from treespec.decode._graphs import warn_without_graphs
from treespec.decode._protocols import Target
from treespec.decode._slots import Slots
from treespec.decode._workspace import Workspace
from treespec.drafters._drafters import Merged, PrivateLookup
from treespec.drafters._protocol import Drafter
from treespec.drafters._source import Source
from treespec.generation._options import Options
from treespec.heads._draft_model import ModelDrafter, ModelDrafts
from treespec.heads._drafter import HeadDrafter
from treespec.heads._drafting import HeadDrafts
from treespec.heads._self_drafts import SelfDrafts
from treespec.ops._backends import MissingKernelError
from treespec.planning._account import Account
from treespec.planning._curve import KNOTS, CostCurve, MeasuredCurve
from treespec.speculation._sizing import Sizing
from treespec.targets._fingerprint import fingerprint
from treespec.targets._hooks import has_request_hooks
from treespec.targets._models import device_of, is_on_one_device
from treespec.targets._pricing import roofline_of_model
from treespec.targets._records import record_of
from treespec.targets._shortcuts import Shortcuts
from treespec.targets.cpu._target import CpuTarget
from treespec.targets.exactness._method import Method
from treespec.targets.exactness._rounding import width_may_change_text


def eager_workspace(model: Any) -> Workspace:
    return Workspace(state_device(device_of(model)) if is_on_one_device(model) else HOST)


@contextmanager
def workspace_for(shortcuts: Shortcuts, options: Options, setup: Hashable) -> Iterator[Workspace]:
    """Provides a workspace for decoding with trees, with CUDA graphs if they can be used.

    `setup` is what the graphs depend on besides the model and the drafter. It is None if no other
    call could reuse them.
    """
    model, drafter = shortcuts.model, options.drafter
    eager, record = eager_workspace(model), record_of(model)
    if not _takes_graphs(model, options, eager.device):
        yield eager
        return
    key, version = (setup, _drafter_setup(options)), shortcuts.fingerprint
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


def is_timed(model: Any, options: Options, target: Target) -> bool:
    """Whether trees may depend on the clock. They must not where that could change the text."""
    return options.nodes is None and not width_may_change_text(model, target)


def drafters_for(
    model: Any, options: Options, slots: Slots, target: Target, *, remembers: bool
) -> tuple[Drafter | None, Drafts]:
    """Returns what drafts on the host, and what drafts on the device.

    An account takes several calls to learn, so a call that `remembers` shares it with the others.
    A subclass of `HeadDrafter` or `ModelDrafter` may override methods, so only those exact types
    bypass the public protocols.
    """
    drafter, accounts = options.drafter, record_of(model).accounts

    def account_of(module: Any) -> Account:
        return accounts.setdefault(module, Account()) if remembers else Account()

    if type(drafter) is HeadDrafter:
        cache, shape, lookup = getattr(target, "cache", None), options.shape, drafter._lookup
        head = HeadDrafts(drafter._head, slots, shape, cache, account_of(drafter._head))
        if lookup is False or shape is not None:
            return None, head
        return options.new_lookup() if lookup is True else lookup, head
    if type(drafter) is ModelDrafter:
        return None, ModelDrafts(drafter, slots, account_of(drafter._model))
    if isinstance(drafter, DraftsMaker):
        return None, drafter.drafts(slots)
    if is_batch_drafter(drafter):
        return None, AdaptedDrafts(drafter, slots)
    return drafter, Drafts(slots)


def self_drafts_for(
    model: Any, options: Options, drafter: Any, slots: Slots, target: Target, *, is_lasting: bool
) -> list[Source]:
    """Returns the source by which the model drafts for itself, if the call is to have it.

    By default it joins a `drafter` that is the usual lookup, where the clock shows whether it pays.
    A target that `is_lasting` serves all of the call.
    """
    is_forced, timed = options.with_copy is True, is_timed(model, options, target)
    if not (type(target) is CpuTarget and is_lasting and not options.ranks.groups):
        if is_forced:
            raise ValueError(
                f'drafter="self" needs a whole pass in C, and this {type(model).__name__} '
                "has none. It must be of a covered family, on the CPU, unquantised, in eval mode, "
                "and without hooks or changed code"
            )
        return []
    is_default = options.with_copy is None and type(drafter) in (Merged, PrivateLookup) and timed
    if not (is_forced or is_default):
        return []
    kept = record_of(model).four_bit
    return [SelfDrafts(kept, target, slots, is_forced=is_forced, is_timed=timed)]


def sizing_for(
    model: Any,
    options: Options,
    method: Method,
    target: Target,
    batch: int,
    closed: bool,
    captured: bool,
) -> Sizing:
    nodes = 0 if method.name == "plain" else options.nodes
    curve: CostCurve | None = None
    if nodes is None and is_timed(model, options, target):
        curves, key = record_of(model).curves, (captured, method.name)
        if key not in curves:
            curves[key] = MeasuredCurve(skips_first=device_of(model) != HOST and not captured)
        curve = curves[key]
        curve.expect_change(0.3)
    elif nodes is None:
        curve = CostCurve(KNOTS, roofline_of_model(model, captured).cost(KNOTS))
    return Sizing(batch, curve, nodes=nodes, packs=target.packs, captured=captured, closed=closed)
