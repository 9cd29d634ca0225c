"""The same jobs as one would write them without treespec."""

import heapq

from ._comparison import torch


def walk_draft(spine, hedges_by_depth, v):
    path, row = [], 0
    for depth, token in enumerate(spine, 1):
        if token == v[row]:
            row = depth
            path.append(row)
            continue
        for hedge_row, hedge_token in hedges_by_depth[depth]:
            if hedge_token == v[row]:
                path.append(hedge_row)
                return path, v[hedge_row]
        break
    return path, v[row]


def pairwise_prefix_tree(beams):
    """ReDrafter's method: compare every pair of beams, and take the first with an equal prefix."""
    equal = beams[:, :, None] == beams[:, None]
    lengths = torch.arange(1, beams.shape[-1] + 1, device=beams.device)
    return (equal.cumsum(-1) == lengths).to(torch.int32).argmax(-2)


def heap_best_first(candidates, logprobs, root, nodes):
    """`best_first` with heapq. Each depth's candidates must be sorted, best first."""
    candidates, logprobs = candidates.tolist(), logprobs.tolist()
    tokens, parents, costs, frontier = [root], [0], [0.0], [(-logprobs[0][0], 0, 0, 0)]
    while frontier and len(tokens) <= nodes:
        cost, parent, depth, rank = heapq.heappop(frontier)
        if rank + 1 < len(logprobs[depth]):
            sibling = costs[parent] - logprobs[depth][rank + 1]
            heapq.heappush(frontier, (sibling, parent, depth, rank + 1))
        if depth + 1 < len(logprobs):
            heapq.heappush(frontier, (cost - logprobs[depth + 1][0], len(tokens), depth + 1, 0))
        tokens.append(candidates[depth][rank])
        parents.append(parent)
        costs.append(cost)
    return tokens, parents


def topk_prune(tokens, parents, depths, logprobs, depth, nodes):
    scores = logprobs
    for _ in range(depth - 1):
        scores = logprobs + scores[parents]
    rows = scores.topk(1 + nodes, sorted=False).indices.sort().values
    return tokens[rows], torch.searchsorted(rows, parents[rows]), depths[rows], rows


def torch_step(beams, root, past, logits, cache):
    """Pack, positions, mask, greedy accept and compaction, with no wait for the device.

    `cache` is one stacked tensor, ``[arrays, B, H, T, D]``, which suits torch best.
    """
    (batch, count, length), device = beams.shape, beams.device
    width, columns = 1 + count * length, torch.arange(cache.shape[3], device=device)
    rows, owners = torch.arange(width, device=device), pairwise_prefix_tree(beams)
    is_new = (owners == rows[:count, None]).flatten(1)
    beam_rows = is_new.cumsum(1).view_as(beams).gather(1, owners)
    flat = beam_rows.flatten(1)
    tokens = beams.new_zeros(batch, width).scatter(1, flat, beams.flatten(1))
    tokens[:, 0] = root
    parent_rows = torch.nn.functional.pad(beam_rows[..., :-1], (1, 0)).flatten(1)
    parents = rows.expand(batch, -1).scatter(1, flat, parent_rows)
    depths = torch.zeros_like(tokens).scatter(1, flat, rows[1 : 1 + length].repeat(batch, count))

    visible = (columns < past[:, None, None]).repeat(1, width, 1)
    ancestors = rows.expand(batch, -1)
    for _ in range(1 + length):
        visible.scatter_(2, (past[:, None] + ancestors)[..., None], True)
        ancestors = parents.gather(1, ancestors)
    mask = torch.where(visible, 0.0, torch.finfo(cache.dtype).min).to(cache.dtype)

    target = logits.argmax(-1)
    matched = (target.gather(1, parent_rows).view_as(beams) == beams).cumprod(-1).sum(-1)
    counts, best = matched.max(1)
    path = beam_rows.gather(1, best[:, None, None].expand(-1, 1, length))[:, 0]
    path = torch.where(rows[:length] < counts[:, None], path, rows[1 : 1 + length])
    requests, slots = torch.arange(batch, device=device)[:, None], past[:, None]
    cache[:, requests, :, slots + rows[1 : 1 + length]] = cache[:, requests, :, slots + path]
    return tokens, past[:, None] + depths, mask, counts + 1
