"""Reading what a user gives a `Speculator`."""

import os
from collections.abc import Iterable, Mapping, Set
from typing import Any, NamedTuple

import numpy as np

from treespec.core._checks import checked_integer
from treespec.core._choices import MAX_PATHS
from treespec.core._sampling import accept_sampled
from treespec.core._tree import Tree
from treespec.drafters._drafters import Merged, PrivateLookup
from treespec.drafters._protocol import Drafter
from treespec.drafters._storage import TABLE_FILE
from treespec.planning._costs import Costs
from treespec.planning._curve import KNOTS, CostCurve, MeasuredCurve
from treespec.speculation._sizing import Sizing


class Proposal(NamedTuple):
    """A step's trees, ``[B, N]``, and how many tokens each slot has cached, ``[B]``."""

    tree: Tree
    past: Any


def read_drafter(drafter: Any) -> Drafter:
    if drafter is None:
        return PrivateLookup()
    if isinstance(drafter, str) and drafter in ("self", "lookup"):
        raise ValueError(f'"{drafter}" is a drafter only for treespec.hf: leave the drafter out')
    if isinstance(drafter, str | os.PathLike):
        is_folder = os.path.isdir(drafter)
        return Merged.load(os.path.join(drafter, TABLE_FILE) if is_folder else drafter)
    if isinstance(drafter, type) or not callable(getattr(drafter, "start", None)):
        raise TypeError(
            "drafter must be an object with a start method, or a lookup table's file or folder, "
            f"got {drafter!r:.60}"
        )
    checked: Drafter = drafter
    return checked


def read_sizing(batch: int, nodes: Any, widths: Any, costs: Any) -> Sizing:
    if widths is not None:
        given = widths.tolist() if hasattr(widths, "tolist") else widths
        if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
            raise TypeError(f"widths must be a list of integers, got {given!r:.60}")
        widths = sorted({checked_integer(w, "each of widths", 1, 1 + MAX_PATHS) for w in given})
        if not widths:
            raise ValueError("widths must have at least one width, got none")
    if nodes is not None:
        nodes = checked_integer(nodes, "nodes", 0, MAX_PATHS)
        if widths is not None and widths[-1] <= nodes:
            raise ValueError(f"nodes={nodes} needs a width of {1 + nodes}, which widths lacks")
        widths = [min(each for each in widths or [1 + nodes] if each > nodes)]
    only_listed = widths is not None
    curve: CostCurve = MeasuredCurve(skips_first=True)
    if costs is not None:
        table = Costs(costs, name="costs")
        curve, widest = CostCurve(batch * table.widths, table.verify), table.widths[-1]
        if widths is None:
            widths = np.union1d(table.widths, KNOTS[widest > KNOTS])
        elif widths[-1] > widest:
            raise ValueError(f"costs must reach the greatest width, {widths[-1]}, got {widest}")
    return Sizing(batch, curve, nodes=nodes, widths=widths, only_listed=only_listed)


def read_end_tokens(given: Any) -> Any:
    """Takes the forms that a config's `eos_token_id` has, too."""
    if given is None or isinstance(given, Set):
        return list(given or ())
    return [given] if isinstance(given, int | np.integer) else given


def read_sampling(**settings: Any) -> list[Any]:
    """Returns the settings as numbers, or raises what `accept_sampled` would for one request."""
    accept_sampled(Tree([0], [0]), np.zeros((1, 1), np.float32), position=0, **settings)
    return [np.asarray(each).item() for each in settings.values()]
