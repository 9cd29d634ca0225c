"""The ranks of a tensor-parallel job must build the same trees, so they share their timings."""

from typing import Any

import torch
import torch.distributed as dist

from treespec.targets._models import device_of
from treespec.targets._transformers import device_mesh


class Ranks:
    def __init__(self, model: Any, process_group: Any) -> None:
        self.device = device_of(model)
        self.groups = [] if process_group is None else [process_group]
        mesh = device_mesh(model)
        if process_group is None and mesh is not None:
            axes = [axis for axis in mesh.mesh_dim_names or () if axis in ("tp", "pp")]
            self.groups = [mesh.get_group(axis) for axis in axes if mesh[axis].size() > 1]

    def agree(self, *values: float) -> list[float]:
        """Returns the maximum of each value over the ranks."""
        if not self.groups:
            return list(values)
        shared = torch.tensor(values, dtype=torch.float32, device=self.device)
        for group in self.groups:
            dist.all_reduce(shared, dist.ReduceOp.MAX, group)
        return list(shared.tolist())
