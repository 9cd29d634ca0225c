"""How the sources' guesses become one tree."""

import numpy as np
import pytest

from tests import plain
from treespec import Speculator, TreeShape
from treespec.drafters import Draft, Merged, SuffixLookup
from treespec.planning._account import Account
from treespec.speculation._draftings import Trees
from treespec.speculation._sizing import Sizing
from treespec.speculation._tree_source import TreeSource


def paths(tree, slot=0):
    tokens, parents = tree.tokens[slot].tolist(), tree.parents[slot].tolist()
    rows = range(1, int(tree.sizes[slot]))
    return [tuple(tokens[each] for each in plain.path_to(parents, row)[1:]) for row in rows]


class Given(TreeSource):
    def __init__(self, tokens, parents, chances):
        super().__init__(1, Account())
        logprobs = np.log([[1, *chances]], dtype=np.float32)
        self.trees = Trees(np.array([[0, *tokens]]), np.array([[0, *parents]]), logprobs)

    def propose(self, nodes, price):
        return self.trees


def merged(nodes, *sources, drafter=None, text=(0,)):
    state = np.array([[text[-1]], [0], [0], [99]])
    spec = Speculator._for_loop(state, drafter, list(sources), Sizing(1, None, nodes=nodes))
    spec._start(0, list(text), [], (), None, None)
    return paths(spec._plan(64)[0])


def test_the_surer_of_two_drafters_counts_for_more():
    """Under the root their weights are 0.6 and 0.4, so 7 gets 0.36, and 8 gets 0.12 + 0.16."""
    likeliest = [(7,), (8,), (8, 4), (7, 9), (3,), (5,)]
    for nodes in range(1, 7):
        head = Given([7, 8, 9, 5], [0, 0, 1, 0], [0.6, 0.2, 0.5, 0.001])
        other = Given([8, 4, 3], [0, 1, 0], [0.4, 0.9, 0.1])
        assert set(merged(nodes, other, head)) == set(likeliest[:nodes])


def test_the_lookup_goes_on_below_another_sources_guess():
    found = merged(4, Given([5], [0], [0.9]), drafter=SuffixLookup(), text=[5, 6, 7, 8, 0])
    assert found[:3] == [(5,), (5, 6), (5, 6, 7)]


def test_a_drafters_rows_keep_their_order():
    given = Given([4, 5, 6, 7], [0, 0, 2, 2], [0.1, 0.8, 0.01, 0.9])
    assert merged(3, given) == [(4,), (5,), (5, 7)]


class Fixed:
    def __init__(self, *fields):
        self.draft, self.updates = Draft(*fields), []

    def start(self, prompt):
        return self

    def propose(self, nodes):
        return self.draft

    def update(self, tree, accepted, logits):
        self.updates.append((tree.tokens.tolist(), accepted.tolist(), logits))


def test_no_row_lies_past_a_limit_an_end_token_or_the_vocabulary():
    drafter = Fixed([0, 1, 2, 3, 9, 4, 50, 5, -1, 2**70], [0, 0, 1, 2, 0, 4, 0, 6, 0, 0])
    spec = Speculator(drafter=drafter, nodes=15)
    spec.add([0], limit=4, end_tokens=9)
    assert paths(spec.propose().tree) == [(1,), (1, 2), (1, 2, 3), (50,), (50, 5)]
    spec.accept(np.zeros((1, 16, 10)))
    assert paths(spec.propose().tree) == [(1,), (1, 2)]


def test_chains_follow_the_likeliest_child():
    drafter = Fixed([0, 1, 2, 3, 4], [0, 0, 0, 2, 2], np.log([1, 0.3, 0.6, 0.2, 0.7]))
    spec = Speculator(drafter=drafter, nodes=7, chains=True)
    spec.add([0])
    assert paths(spec.propose().tree) == [(2,), (2, 4)]


@pytest.mark.parametrize("shape", [(2, 4, 6), (8, 6)], ids=["by slot", "flat"])
def test_a_users_drafter_gets_its_own_rows(rng, shape):
    drafter, logits = Fixed([0, 3], [0, 0]), rng.standard_normal((2, 4, 6))
    logits[1, 0, 3] = logits[1, 1, 5] = 9
    spec = Speculator(2, drafter=drafter, nodes=3)
    spec.remove([spec.add([1]), spec.add([2])][0])
    spec.propose()
    spec.accept(logits.reshape(shape))
    ((tokens, emitted, rows),) = drafter.updates
    assert (tokens, emitted, rows.tolist()) == ([2, 3], [3, 5], logits[1, :2].tolist())


def test_a_shape_is_filled_as_the_drafter_alone_fills_it(rng):
    shape, text = TreeShape([2, 2, 1]), rng.integers(0, 4, 60).tolist()
    spec = Speculator(drafter=Merged(shape), nodes=shape.topology().width - 1)
    spec.add(text)
    tree, draft = spec.propose().tree, Merged(shape).start(text).propose(99)
    assert (tree.tokens[0].tolist(), tree.parents[0].tolist()) == (draft.tokens, draft.parents)
    assert draft.parents == shape.topology().parents.tolist()


def test_a_prediction_is_found_again_after_an_edit():
    spec = Speculator(nodes=3)
    spec.add([0], prediction=range(100, 140))
    assert paths(spec.propose().tree)[-1] == (100, 101, 102)
    for tokens in [100, 7], [120], [121]:
        spec.update([tokens])
        tree = spec.propose().tree
    assert paths(tree)[-1] == (122, 123, 124)
