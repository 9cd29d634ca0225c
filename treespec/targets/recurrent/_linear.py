"""What linear attention of any kind does: S <- exp(g) S + k u', and out = S'q.

With G the sum of the log decays g on a row's path, and j running over that path:

    out_i = exp(G_i) S'q_i + sum_j exp(G_i - G_j) (q_i . k_j) u_j

So a pass reads S once, and keeps only k and u for each row. STree (arXiv 2505.14969) does the same.
Tensors are ``[B, heads, N, ...]``. Several heads may share their queries and keys.
"""

import torch
from torch import Tensor

from treespec.targets.recurrent._paths import Paths
from treespec.targets.recurrent._states import Commit

FORGOTTEN = -40.0  # Far below rounding. Smaller factors end in subnormals, which are slow on a CPU.


class LinearAttention:
    def __init__(self, paths: Paths, state: Tensor, keys: Tensor, log_decays: Tensor) -> None:
        """`state` is ``[B, H, K, V]``, and `log_decays` ``[B, N, H]``."""
        self.requests, self.state, self.keys = paths.requests, state, keys
        self.heads = state.shape[1]
        on_path, apart = paths.ancestors[:, None] * log_decays.mT[:, :, None], ~paths.ancestors
        # G_i - G_j as a sum of its own, since the difference would lose its small terms.
        between = on_path.flatten(1, 2) @ apart.mT.float()
        self.since_state = _exp(on_path.sum(-1, keepdim=True))
        self.since_row = _exp(between.view_as(on_path).masked_fill_(apart[:, None], -torch.inf))

    def from_state(self, *queries: Tensor) -> tuple[Tensor, ...]:
        """What each finds in the committed state."""
        found = self._for_each_head(torch.cat(queries, 2)) @ self.state
        return tuple(each * self.since_state for each in found.chunk(len(queries), 2))

    def weights(self, queries: Tensor) -> Tensor:
        """``[B, H, N, N]``: how much a row finds of each row's value."""
        return self._for_each_head(queries @ self.keys.mT) * self.since_row

    def committing(self, values: Tensor) -> Commit:
        def commit(last: Tensor) -> None:
            moves, row = (last >= 0)[:, None, None], (self.requests, slice(None), last.clamp(min=0))
            # Not a product with zero, which would keep a NaN.
            written = (values * self.since_row[row][..., None]).where(moves[..., None], 0)
            self.state.mul_(self.since_state[row].where(moves, 1)[..., None])
            keys = self._for_each_head(self.keys.where(moves[..., None], 0)).flatten(0, 1)
            self.state.view(-1, *self.state.shape[2:]).baddbmm_(keys.mT, written.flatten(0, 1))

        return commit

    def _for_each_head(self, shared: Tensor) -> Tensor:
        return (
            shared[:, :, None].expand(-1, -1, self.heads // shared.shape[1], -1, -1).flatten(1, 2)
        )


def _exp(logs: Tensor) -> Tensor:
    return logs.clamp(min=FORGOTTEN).exp_().masked_fill_(logs < FORGOTTEN, 0)
