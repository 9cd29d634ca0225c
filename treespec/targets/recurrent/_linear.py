"""The recurrence shared by all kinds of linear attention: S <- exp(g) S + k u', and out = S'q.

With G the sum of the log decays g on a row's path, and j running over that path:

    out_i = exp(G_i) S'q_i + sum_j exp(G_i - G_j) (q_i . k_j) u_j

So a pass reads S once, and keeps only k and u for each row. STree (arXiv 2505.14969) does the same.
Tensors are ``[B, heads, N, ...]``. Several heads may share their queries and keys.
"""

import torch
from torch import Tensor

from treespec.targets.recurrent._paths import Paths
from treespec.targets.recurrent._states import Commit

# A log decay below this counts as a factor of 0. Such a factor is far below rounding error, and
# would lead to subnormal numbers, which are slow on a CPU.
MIN_LOG_DECAY = -40.0


class LinearAttention:
    def __init__(self, paths: Paths, state: Tensor, keys: Tensor, log_decays: Tensor) -> None:
        """`state` is ``[B, H, K, V]``, and `log_decays` ``[B, N, H]``."""
        self.requests, self.state, self.keys = paths.requests, state, keys
        self.heads = state.shape[1]
        # On a CPU, products are several times faster if they take the state as it is stored.
        self._is_transposed = not state.is_contiguous()
        on_path, apart = paths.ancestors[:, None] * log_decays.mT[:, :, None], ~paths.ancestors
        # Sum G_i - G_j directly, since subtracting the two sums would lose the small terms.
        between = on_path.flatten(1, 2) @ apart.mT.float()
        self.decay_from_state = _exp(on_path.sum(-1, keepdim=True))
        self.decay_from_row = _exp(
            between.view_as(on_path).masked_fill_(apart[:, None], -torch.inf)
        )

    def from_state(self, *queries: Tensor) -> tuple[Tensor, ...]:
        """Returns exp(G_i) S'q_i, the committed state's part of the output, for each argument."""
        rows, state = self._for_each_head(torch.cat(queries, 2)), self.state
        found = (state.mT @ rows.mT).mT if self._is_transposed else rows @ state
        return tuple(each * self.decay_from_state for each in found.chunk(len(queries), 2))

    def weights(self, queries: Tensor) -> Tensor:
        """Returns exp(G_i - G_j) (q_i . k_j), the weight of u_j in row i, as ``[B, H, N, N]``."""
        return self._for_each_head(queries @ self.keys.mT) * self.decay_from_row

    def committing(self, values: Tensor) -> Commit:
        def commit(last: Tensor) -> None:
            moves, row = (last >= 0)[:, None, None], (self.requests, slice(None), last.clamp(min=0))
            # Use `where`, since multiplying by zero would keep a NaN.
            written = (values * self.decay_from_row[row][..., None]).where(moves[..., None], 0)
            self.state.mul_(self.decay_from_state[row].where(moves, 1)[..., None])
            keys = self._for_each_head(self.keys.where(moves[..., None], 0))
            state, left, right = self.state, keys, written
            if self._is_transposed:
                state, left, right = state.mT, written, keys
            state.view(-1, *state.shape[2:]).baddbmm_(left.flatten(0, 1).mT, right.flatten(0, 1))

        return commit

    def _for_each_head(self, shared: Tensor) -> Tensor:
        return (
            shared[:, :, None].expand(-1, -1, self.heads // shared.shape[1], -1, -1).flatten(1, 2)
        )


def _exp(logs: Tensor) -> Tensor:
    return logs.clamp(min=MIN_LOG_DECAY).exp_().masked_fill_(logs < MIN_LOG_DECAY, 0)
