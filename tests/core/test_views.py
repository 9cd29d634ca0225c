"""Parts of a batch as views, and batches made of single trees."""

import pickle

import numpy as np
import pytest

import treespec as ts
from tests import plain
from treespec import Accepted, Tree


@pytest.fixture
def rows(rng):
    return plain.random_trees(rng, 5, 7)


@pytest.mark.parametrize("index", [0, 3, -1, np.int32(2), slice(1, 4), slice(-2, 9), slice(3, 1)])
def test_a_view_holds_those_requests(lib, rows, rng, index):
    tree = lib.tree(*rows)
    accepted = ts.accept(tree, lib.array(rng.integers(0, 3, (5, 7))))
    for whole in tree, accepted:
        expected = [np.array(field)[index].tolist() for field in lib.fields(whole)]
        part = whole[index]
        assert (
            lib.fields(part)
            == lib.fields(part.to(whole))
            == lib.fields(whole[:][index])
            == expected
        )
        if lib.on_host:
            assert lib.fields(pickle.loads(pickle.dumps(part))) == expected
    assert accepted[index].tolist() == accepted.tolist()[index]
    assert lib.fields(tree[1:][1:][2]) == lib.fields(tree[4])


def test_a_step_on_views_writes_only_their_requests(lib, rows, rng):
    tree, logits = lib.tree(*rows), lib.array(rng.random((5, 7, 3000)) ** 9 + 9 * np.eye(7, 3000))
    expected = lib.fields(ts.accept_greedy(tree, logits))
    out = Accepted.empty(7, batch=5, like=tree)
    blank, fields = lib.fields(out), out.counts
    ts.accept_greedy(tree[1:3], logits[1:3], out=out[1:3])
    ts.accept_greedy(tree[4], logits[4], out=out[4])
    for found, own, untouched in zip(lib.fields(out), expected, blank, strict=True):
        assert found == [untouched[0], *own[1:3], untouched[3], own[4]]
    assert lib.list(fields) == lib.fields(out)[2]
    assert lib.list(ts.attention_mask(tree[2], 3)) == lib.list(ts.attention_mask(tree, 3))[2]


def test_views_of_one_batch_may_be_input_and_output_if_they_are_apart(lib, rows):
    tree, scores = lib.tree(*rows), lib.array(-np.ones((2, 7)))
    expected = lib.fields(ts.prune(tree[:2], scores, nodes=6, budget=2).tree)
    places = lib.array(np.zeros((2, 7), int))
    ts.prune(tree[:2], scores, nodes=6, budget=2, out=(tree[2:4], places))
    assert lib.fields(tree[2:4]) == expected
    tree[4].assign(tree.tokens[0], tree.parents[0])
    assert lib.fields(tree[4]) == lib.fields(tree[0])

    accepted = ts.accept(tree, tree.tokens)
    ts.truncate(accepted[:2], limit=0, out=accepted[:2])
    for overlapping in (
        lambda: ts.prune(tree[:2], scores, nodes=6, out=(tree[1:3], places)),
        lambda: ts.truncate(accepted[:2], out=accepted[1:3]),
        lambda: ts.position_ids(tree[0], out=tree.depths[0]),
        lambda: Tree.stack([tree[1], tree[0]], out=tree[:2]),
    ):
        with pytest.raises(ValueError, match="share memory"):
            overlapping()


def test_a_view_outlives_its_batch_and_a_loop_gives_each_request(lib, rows):
    parts = list(lib.tree(*rows))
    assert [lib.list(part.parents) for part in parts] == np.array(rows[1]).tolist()


@pytest.mark.parametrize(
    ("index", "error"),
    [
        (5, IndexError),
        (-6, IndexError),
        (slice(0, 4, 2), ValueError),
        ([1], TypeError),
        (True, TypeError),
    ],
)
def test_a_bad_index(rows, index, error):
    with pytest.raises(error, match="must"):
        Tree(*rows)[index]
    with pytest.raises(TypeError, match="only a batch"):
        Tree(*rows)[0][index]


def test_a_new_view_of_the_same_requests_allocates_nothing(device_log):
    from tests.emulator import cupy

    tree, logits = (
        Tree.empty(2, batch=3, like=cupy.asarray([0])),
        cupy.asarray(np.ones((2, 2, 3000))),
    )
    out = Accepted.empty(2, batch=3, like=tree)
    for _ in range(2):
        device_log.clear()
        ts.accept_greedy(tree[:2], logits, out=out[:2])
    assert {event.kind for event in device_log} == {"launch"}


@pytest.mark.parametrize("count", [1, 3, 70])
def test_stacking_pads_to_the_widest(lib, rng, count):
    rows = [[each[0] for each in plain.random_trees(rng, 1, 1 + at % 9)] for at in range(count)]
    trees, widest = [lib.tree(*each) for each in rows], min(9, count)

    def expected(width):
        tokens = [[*each[0], *[0] * (width - len(each[0]))] for each in rows]
        parents = [[*each[1], *range(len(each[1]), width)] for each in rows]
        return lib.fields(lib.tree(tokens, parents))

    assert lib.fields(Tree.stack(trees)) == expected(widest)
    out = Tree.stack(trees[::-1], width=40)
    assert Tree.stack(tuple(trees), out=out) is out
    assert lib.fields(out) == expected(40)


def test_what_cannot_be_stacked(device, rows):
    lone = Tree([1, 2], [0, 0])
    for trees, options, cause in [
        ([], {}, "at least one"),
        ([lone, Tree(*rows)], {}, r"trees\[1\] must have shape \(7,\)"),
        ([lone, device.tree([1], [0])], {}, r"trees\[1\] must be on the host"),
        ([lone], {"width": 1}, r"width must be in 2\.\."),
    ]:
        with pytest.raises(ValueError, match=cause):
            Tree.stack(trees, **options)
