"""What an engine would otherwise write in torch operations, at a batch of 8 and 32 rows."""

import numpy as np

import treespec

from ._comparison import _Comparison, tensor, torch

BATCH, WIDTH = 8, 32


class _AgainstTorch(_Comparison):
    against, at_least = "the same in torch operations", 10
    baseline_needs_torch = True

    def step(self):
        """Trees of varied sizes, and paths of about four rows."""
        rows = np.arange(WIDTH)
        sizes = self.rng.integers(WIDTH // 2, WIDTH + 1, (BATCH, 1))
        parents = np.where(rows < sizes, np.maximum(rows - 1, 0) // 2, rows)
        tree = treespec.Tree(tensor(np.tile(rows, (BATCH, 1))), parents)
        following = 2 * rows + self.rng.integers(1, 3, (BATCH, WIDTH))
        return tree, treespec.accept(tree, following), tensor(rows)


class Slice(_AgainstTorch):
    ours, baseline = "tree[2:6]", "tokens[2:6], parents[2:6], depths[2:6], sizes[2:6]"

    def prepare(self, _):
        tree = self.step()[0]
        tokens, parents, depths, sizes = tree.tokens, tree.parents, tree.depths, tree.sizes
        return locals()


class Stack(_AgainstTorch):
    ours, baseline = "Tree.stack(trees, out=out)", "stacked()"

    def prepare(self, _):
        whole, _, rows = self.step()
        trees = [treespec.Tree(t.tokens[: t.sizes], t.parents[: t.sizes]) for t in whole]
        fields = [[getattr(t, name) for t in trees] for name in ("tokens", "parents", "depths")]
        out, sizes = treespec.Tree.stack(trees, width=WIDTH), [tree.sizes for tree in trees]

        def stacked():
            tokens, parents, depths = (
                torch.nn.utils.rnn.pad_sequence(field, True, padding)
                for field, padding in zip(fields, (0, -1, 0), strict=True)
            )
            return (
                tokens,
                parents.where(parents >= 0, rows[: parents.shape[1]]),
                depths,
                torch.stack(sizes),
            )

        assert not torch or torch.equal(stacked()[1], treespec.Tree.stack(trees).parents)
        return locals()


class Truncate(_AgainstTorch):
    ours, baseline = "truncate(accepted, end_tokens=ends, limit=limit, out=out)", "truncated()"

    def prepare(self, _):
        _, accepted, places = self.step()
        rows, tokens, counts = accepted.rows, accepted.tokens, accepted.counts
        ends, limit = tensor([4, 11]), tensor(self.rng.integers(0, 9, BATCH))
        out = treespec.truncate(accepted, end_tokens=ends, limit=limit)

        def truncated():
            first_end = places.where((tokens[..., None] == ends).any(-1), WIDTH).amin(1)
            kept = counts.minimum(limit).minimum(first_end + 1)
            cut = places >= kept[:, None]
            return rows.masked_fill(cut, -1), tokens.masked_fill(cut, -1), kept

        assert not torch or torch.equal(truncated()[1], out.tokens)
        return locals()


class PagedSlots(_AgainstTorch):
    ours, baseline = "paged_slots(tree, past, table, page_size=16, out=out)", "slots()"

    def prepare(self, _):
        tree, _, rows = self.step()
        past = tensor(self.rng.integers(0, 900, BATCH))
        table = tensor(self.rng.permutation(BATCH * 64).reshape(BATCH, 64))
        out = treespec.paged_slots(tree, past, table, page_size=16)

        def slots():
            tokens = past[:, None] + rows
            return table.gather(1, tokens // 16) * 16 + tokens % 16

        assert not torch or torch.equal(slots(), out)
        return locals()


class GatherPath(_AgainstTorch):
    ours, baseline = "gather_path(values, accepted, out=out)", "gathered()"
    params, param_names = ([1, 4096],), ("values a row",)

    def prepare(self, size):
        accepted, firsts = self.step()[1], tensor(WIDTH * np.arange(BATCH)[:, None])
        values, rows = self.rng.standard_normal((BATCH, WIDTH, size)), accepted.rows
        values = tensor(values).bfloat16() if torch else values.astype(np.float16)
        out = treespec.gather_path(values, accepted)

        def gathered():
            found = values.flatten(0, 1).index_select(0, (firsts + rows.clamp(min=0)).flatten())
            return found.view_as(values).masked_fill_(rows[..., None] < 0, 0)

        assert not torch or torch.equal(gathered(), out)
        return locals()


class PruneToBudgets(_AgainstTorch):
    """The paths' scores are computed beforehand for the baseline, outside its time."""

    ours, baseline = "prune(tree, logprobs, nodes=15, budget=budget, out=out)", "pruned()"

    def prepare(self, _):
        tree, _, rows = self.step()
        logprobs = tensor(-self.rng.random((BATCH, WIDTH), np.float32))
        budget = tensor(self.rng.integers(0, 16, BATCH))
        out = treespec.prune(tree, logprobs, nodes=15, budget=budget)
        tokens, parents, depths = tree.tokens, tree.parents, tree.depths
        if not torch:
            return locals()
        paths = treespec.attention_mask(tree).float()[..., 1:] @ logprobs[:, 1:, None]
        scores = paths[..., 0].masked_fill(rows >= tree.sizes[:, None], -torch.inf)

        def pruned():
            unused = rows[:16] > budget[:, None]
            kept = scores.topk(16).indices.masked_fill(unused, WIDTH - 1).sort().values
            above = torch.searchsorted(kept, parents.gather(1, kept)).where(~unused, rows[:16])
            return above, *(
                each.gather(1, kept).masked_fill(unused, 0) for each in (tokens, depths)
            )

        assert torch.equal(pruned()[0], out.tree.parents)
        return locals()


class BestFirstToBudgets(_AgainstTorch):
    """The baseline keeps the best paths depth by depth. It returns their scores, and no tree."""

    ours = "best_first(candidates, logprobs, 0, nodes=31, budget=budget, out=out)"
    baseline = "likeliest()"

    def prepare(self, _):
        logits = 3 * self.rng.standard_normal((BATCH, 6, 99), np.float32)
        logits -= np.logaddexp.reduce(logits, -1, keepdims=True)
        best = (-logits).argsort()[..., :8].copy()
        logprobs, candidates = tensor(np.take_along_axis(logits, best, -1)), tensor(best)
        budget, places = tensor(self.rng.integers(0, 32, BATCH)), tensor(np.arange(31))
        out = treespec.best_first(candidates, logprobs, 0, nodes=31, budget=budget)

        def likeliest():
            levels = [logprobs[:, 0]]
            for depth in range(1, 6):
                longer = levels[-1][..., None] + logprobs[:, depth, None]
                levels.append(longer.flatten(1).topk(31).values)
            return torch.cat(levels, 1).topk(31).values.masked_fill(places >= budget[:, None], 0)

        return locals()


class FlatLogits(_Comparison):
    ours, baseline = "accept_greedy(tree, flat, out=out)", "accept_greedy(tree, logits, out=out)"
    against, at_most = "the same logits with a batch axis", 1.1

    def prepare(self, _):
        tree = _AgainstTorch.step(self)[0]
        logits = tensor(self.rng.standard_normal((BATCH, WIDTH, 64), np.float32))
        flat, out = logits.reshape(-1, 64), treespec.accept_greedy(tree, logits)
        return locals()
