"""Growing a tree from scores."""

from itertools import product

import numpy as np
import pytest
import torch

from tests import plain
from treespec import Tree
from treespec.heads._growth import Beam, best_paths, grow


def chances_by_path(tokens, parents, logprobs):
    rows = [row for row, parent in enumerate(parents) if parent < row]
    paths = (tuple(tokens[each] for each in plain.path_to(parents, row)[1:]) for row in rows)
    return {
        path: float(np.exp(float(logprobs[row]))) for path, row in zip(paths, rows, strict=True)
    }


def grown(table, nodes, level_cost):
    """Grows a tree from root 0, where `table` gives each token's log-probabilities for the next.

    Returns each path's probability, and the frontier's width in each pass.
    """
    widths, root = [], torch.zeros(1, dtype=torch.long)

    def expand(frontier):
        widths.append(frontier.width)
        return table[frontier.last_tokens]

    out = Tree.empty(1 + nodes, batch=1, like=root)
    logprobs = grow(root, expand, Beam(nodes, 7, root == 0, level_cost), 7, out)
    return chances_by_path(out.tokens[0].tolist(), out.parents[0].tolist(), logprobs[0]), widths


@pytest.mark.parametrize("level_cost", [None, 0.0])
@pytest.mark.parametrize("seed", range(5))
def test_a_beam_finds_the_likeliest_paths(seed, level_cost):
    table = (2 * torch.randn(9, 9, generator=torch.manual_seed(seed))).log_softmax(-1)
    frontier, best = {(t,): table[0, t] for t in range(9)}, set()
    for _ in range(7):
        best.add(path := max(frontier, key=frontier.get))
        score = frontier.pop(path)
        frontier |= {(*path, t): score + table[path[-1], t] for t in range(9)}
    assert grown(table, 7, level_cost)[0].keys() == best


@pytest.mark.parametrize("nodes", [1, 7, 31, 400])
def test_a_lattice_gives_the_likeliest_of_all_its_paths(nodes):
    lattice = (3 * torch.randn(2, 4, 4, 4, generator=torch.manual_seed(nodes))).log_softmax(-1)
    tokens, root = torch.arange(32).view(2, 4, 4), torch.tensor([50, 51])
    out = Tree.empty(1 + nodes, batch=2, like=root)
    stated = best_paths(root, tokens, lattice, out)
    for at in range(2):
        steps = {}
        for ranks in (each for depth in range(1, 5) for each in product(range(4), repeat=depth)):
            path = tuple(tokens[at, range(len(ranks)), ranks].tolist())
            steps[path] = lattice[at, range(len(ranks)), (0, *ranks[:-1]), ranks]
        best = sorted(steps, key=lambda path: -steps[path].sum())[:nodes]
        found = chances_by_path(out.tokens[at].tolist(), out.parents[at].tolist(), stated[at])
        assert found == pytest.approx({path: float(steps[path][-1].exp()) for path in best})


def test_growth_stops_where_a_level_costs_more_than_it_gains():
    halving = torch.tensor([0.5] + [0.5 / 99] * 99).log().expand(100, -1)
    assert grown(halving, 63, None)[1] == [1] + [8] * 6
    assert grown(halving, 63, 0.04)[1] == [1] * 4
    assert grown(halving, 63, 0.3)[1] == [1]
