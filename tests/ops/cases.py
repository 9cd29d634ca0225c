"""Test cases for attention, with reference results from a dense mask in float64."""

import numpy as np
import torch

from tests import plain
from treespec import Tree
from treespec.ops._layout import Layout, Scoring, additive
from treespec.ops._tree import mask_and_depths

CASES = {
    "plain": {},
    "one row": {"width": 1},
    "one row in a window": {"width": 1, "window": 5, "padded": True},
    "no groups": {"heads": 2},
    "many rows and keys": {"width": 40, "pasts": (0, 300, 63), "heads": 4},
    "a long context": {"pasts": (512, 513, 700), "width": 4, "window": 600},
    "a window": {"window": 9},
    "a window shorter than the tree": {"window": 2},
    "a window of one": {"window": 1},
    "a soft cap": {"softcap": 1.5},
    "sinks": {"sunk": True},
    "padding": {"padded": True},
    "odd sizes": {"dim": 24, "value_dim": 10},
    "wide heads": {"value_dim": 512, "heads": 2, "pasts": (0, 20, 3)},
    "everything": {"window": 70, "softcap": 2.0, "sunk": True, "padded": True},
}


class Case:
    def __init__(
        self, dtype=torch.float32, device="cpu", width=11, pasts=(0, 130, 17), heads=6, dim=16,
        value_dim=None, window=None, softcap=None, sunk=False, padded=False,
    ):  # fmt: skip
        torch.manual_seed(0)
        rng, batch, slots = np.random.default_rng(0), len(pasts), max(pasts) + width + 3
        rows = np.arange(width)
        parents = rng.integers(np.maximum(rows - 3, 0), np.maximum(rows, 1), (batch, width))
        parents[-1, 1 + width // 2 :] = rows[1 + width // 2 :]
        self.parents, self.past = (torch.tensor(each, device=device) for each in (parents, pasts))
        self.query, self.keys, self.values = (
            torch.randn(shape).to(device, dtype)
            for shape in (
                (batch, heads, width, dim),
                (batch, 2, slots, dim),
                (batch, 2, slots, value_dim or dim),
            )
        )
        self.padding = (torch.rand(batch, slots) < 0.6).to(device) if padded else None
        sinks = torch.randn(heads).to(device, dtype) if sunk else None
        self.window, self.scoring = window, Scoring(0.4, softcap, sinks)

    def arguments(self, kind=Tree):
        options = {"window": self.window, "padding_mask": self.padding, **self.scoring._asdict()}
        tree = kind(self.parents, self.parents)
        return (self.query, self.keys, self.values, tree, self.past), options

    def expected(self):
        query, keys, values = (each.cpu().double() for each in (self.query, self.keys, self.values))
        keys, values = (each.repeat_interleave(query.shape[1] // 2, 1) for each in (keys, values))
        scores, cap = self.scoring.scale * query @ keys.mT, self.scoring.softcap
        scores = cap * (scores / cap).tanh() if cap else scores
        visible = torch.zeros_like(scores, dtype=torch.bool)
        for at, (parents, past) in enumerate(
            zip(self.parents.tolist(), self.past.tolist(), strict=True)
        ):
            for row, parent in enumerate(parents):
                path = [row] if parent == row else plain.path_to(parents, row)
                seen = [*range(past), *(past + each for each in path)][-(self.window or 9999) :]
                if self.padding is not None:
                    seen = [slot for slot in seen if slot >= past or self.padding[at, slot]]
                visible[at, :, row, seen] = True
        weights = scores.exp() * visible
        total = weights.sum(-1, keepdim=True)
        if self.scoring.sinks is not None:
            total += self.scoring.sinks.cpu().double().exp()[:, None, None]
        return (weights / total @ values).transpose(1, 2)

    def check(self, found, expected):
        tolerance = max(1e-5, 4 * torch.finfo(self.query.dtype).eps)
        assert found.dtype == self.query.dtype
        torch.testing.assert_close(found.cpu().double(), expected, atol=tolerance, rtol=tolerance)

    def check_packed(self, attend):
        """Checks `attend` on packed queries: uneven row counts, an empty request and filler."""
        width, dtype = self.parents.shape[1], self.query.dtype
        slots = torch.arange(self.keys.shape[2], device=self.past.device)
        key_mask, first = None, torch.zeros_like(self.past)
        if self.padding is not None:
            first += 4
            self.padding[:, :4] = False
            key_mask = additive(~self.padding & (slots >= 4) & (slots < self.past[:, None]), dtype)
        tree_mask, depths = mask_and_depths(self.parents, dtype, self.window)
        for sizes in ([width, width, 1 + width // 2], [1 + width // 3, 1, 0]):
            starts = self.past.new_tensor([0, *sizes]).cumsum(0)
            layout = Layout(starts, self.past, first, depths, tree_mask, key_mask, self.window)

            def packed(rows, sizes=sizes):
                kept = [own[:size] for own, size in zip(rows, sizes, strict=True)]
                return torch.cat([*kept, rows.new_zeros(2, *rows.shape[2:])])

            query = packed(self.query.transpose(1, 2))
            found = attend(query, self.keys, self.values, layout, self.scoring)
            self.check(found, packed(self.expected()))
        # Query only the last rows, as when a tree grows by one level.
        last = slice(None), slice(-1 - width // 3, None)
        query = self.query.transpose(1, 2)[last]
        starts = torch.arange(len(query) + 1, device=query.device) * query.shape[1]
        own = depths[last].contiguous(), tree_mask[last].contiguous()
        layout = Layout(starts, self.past, first, *own, key_mask, self.window)
        found = attend(query.flatten(0, 1), self.keys, self.values, layout, self.scoring)
        self.check(found, self.expected()[last].flatten(0, 1))
