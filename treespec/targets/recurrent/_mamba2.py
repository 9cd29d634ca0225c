"""Mamba-2, as linear attention: C is the query, B the key, and dt x the value."""

from typing import Any

import torch
from torch import Tensor

from treespec.targets.recurrent._linear import LinearAttention
from treespec.targets.recurrent._paths import Paths
from treespec.targets.recurrent._states import Commit


def scan(
    paths: Paths,
    state: Tensor,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    **_: Any,
) -> tuple[tuple[Tensor, Tensor], Commit]:
    """Stands in for `mamba2_chunk_scan`. It ignores `dt_limit`, as a plain step does."""
    if dt_bias is not None:
        dt = dt + dt_bias.to(dt.dtype)
    dt = paths.by_request(torch.nn.functional.softplus(dt) if dt_softplus else dt)
    x, keys, queries = (paths.by_request(each).transpose(1, 2) for each in (hidden_states, B, C))
    layer = LinearAttention(paths, state.mT, keys, dt * A.float())
    written = x * dt.mT[..., None]
    out = layer.from_state(queries)[0] + layer.weights(queries) @ written
    if D is not None:
        out += x * D[:, None, None]
    out = paths.by_row(out.transpose(1, 2), hidden_states)
    return (out.to(hidden_states.dtype), state), layer.committing(written)
