from itertools import pairwise

import numpy as np
import pytest

from tests import plain
from tests.libraries import FLOATS
from treespec import Accepted, Topology, Tree, TreeShape, accept
from treespec.drafters import Merged, SuffixLookup, TokenRecycling


def paths(draft):
    rows = range(1, len(draft.tokens))
    return [[draft.tokens[each] for each in plain.path_to(draft.parents, row)[1:]] for row in rows]


def emit(request, *tokens, logits=None):
    for token in tokens:
        root = Tree(request.propose(0).tokens, [0])
        request.update(root, Accepted([0], [token], 1), logits)


def test_lookup_continues_the_longest_match_first():
    draft = SuffixLookup().start([1, 2, 3, 4, 5, 6, 9, 4, 7, 8, 1, 2, 3, 4]).propose(300)
    assert draft.tokens[:2] == [4, 5]
    assert [5, 6, 9] in paths(draft)
    assert [7] in paths(draft)


def test_lookup_reads_what_was_emitted():
    request = SuffixLookup().start([1])
    assert request.propose(7).tokens == [1]
    emit(request, 2, 3, 2**32 - 1, 2)
    assert paths(request.propose(2)) == [[3], [3, 2**32 - 1]]


def test_lookup_finds_its_place_again_after_a_changed_token():
    assert paths(SuffixLookup().start([1, 2, 3, 4, 5, 6, 1, 2, 3, 99]).propose(1)) == [[5]]


@pytest.mark.parametrize("dtype", FLOATS)
def test_recycling_keeps_what_rejected_rows_predicted(lib, rng, dtype):
    logits = rng.uniform(-9, -5, (3, 1000))
    logits[0, 7] = logits[1, 500] = logits[2, 999] = 5
    logits[2, 30] = 4
    tree, request = Tree([1, 7, 8], [0, 0, 0]), TokenRecycling().start([1])
    request.update(tree, accept(tree, [7, 500, 0]), lib.array(logits, dtype))
    emit(request, 8)
    assert paths(request.propose(2)) == [[999], [30]]


def test_logits_that_are_no_distribution_teach_nothing():
    request = TokenRecycling().start([1])
    for value in (np.nan, np.inf, -np.inf):
        emit(request, 1, logits=np.full((1, 20), value))
    assert request.propose(3).tokens == [1]


def test_the_merge_uses_both_in_one_tree():
    request = Merged().start([1, 2, 3, 5])
    emit(request, 9, logits=9.0 * np.eye(10)[[2]])
    emit(request, 5)
    assert {(9,), (2,), (2, 3)} <= set(map(tuple, paths(request.propose(63))))


@pytest.mark.parametrize("kind", [SuffixLookup, TokenRecycling, Merged])
def test_drafts_are_valid_best_first_trees(rng, kind):
    request, sizes = kind().start(rng.integers(0, 6, 50).tolist()), []
    for nodes in rng.integers(0, 40, 200).tolist():
        draft = request.propose(nodes)
        tree = Tree(draft.tokens, draft.parents)
        chances = [
            sum(np.take(draft.logprobs, plain.path_to(draft.parents, r))) for r in range(tree.width)
        ]
        assert tree.sizes == tree.width <= 1 + nodes
        assert (np.diff(chances) < 1e-6).all()
        assert len(set(map(tuple, paths(draft)))) == tree.width - 1
        logits = rng.standard_normal((tree.width, 6))
        request.update(tree, accept(tree, logits.argmax(-1)), logits)
        sizes.append(tree.width)
    assert max(sizes) > 30


def test_chances_become_true_frequencies(rng):
    request, stated = SuffixLookup().start([0]), []
    for step, token in enumerate(rng.choice([1, 2], 3000, p=[0.8, 0.2]).tolist()):
        emit(request, 1000 + step, 0)
        draft = request.propose(1)
        stated.append(np.exp(draft.logprobs[-1]) * (draft.tokens[-1] == 1))
        emit(request, token)
    assert np.mean(stated[-500:]) == pytest.approx(0.8, abs=0.07)


def test_a_shape_is_filled_where_there_are_candidates():
    text = [1, 3, 4, 0, 1, 2, 5, 6, 0, 1]
    assert len(paths(SuffixLookup(TreeShape([1, 1, 1])).start(text).propose(9))[-1]) == 3
    sparse = Topology.from_choices([[0], [1], [7], [1, 0], [7, 0]])
    assert SuffixLookup(sparse).start(text).propose(9).parents == [0, 0, 0, 2]


def test_memory_stays_under_its_cap_and_recent_requests_stay(rng):
    drafter = SuffixLookup(max_bytes=2**22)
    texts = rng.integers(0, 2**32, (60, 500)).tolist()
    for text in texts:
        drafter.start(text)
    assert 2**20 < drafter.nbytes <= 2**22

    def recalled(text):
        return np.mean([drafter.start([a]).propose(1).tokens == [a, b] for a, b in pairwise(text)])

    assert recalled(texts[-1]) > 0.95
    assert recalled(texts[0]) < 0.05


def test_bad_input_is_named():
    for prompt in ([], [[1]], [-1]):
        with pytest.raises(ValueError, match="prompt"):
            Merged().start(prompt)
    with pytest.raises(ValueError, match=r"logits must have shape \(1, vocabulary\)"):
        emit(Merged().start([1]), 1, logits=np.zeros((2, 5)))
    with pytest.raises(ValueError, match="root must be the text's last token, 4, got 9"):
        Merged().start([3, 4]).update(Tree([9], [0]), Accepted([0], [1], 1), None)
    with pytest.raises(ValueError, match="max_bytes"):
        Merged(max_bytes=0)
