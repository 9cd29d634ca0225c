"""What an engine would otherwise write itself: slots, paths, flat logits and budgets."""

import numpy as np
import pytest

import treespec as ts
from tests import plain


@pytest.mark.parametrize("page_size", [1, 3, 16])
def test_paged_slots(lib, rng, page_size):
    tree, past = lib.tree(*plain.random_trees(rng, 4, 37)), rng.integers(0, 20, 4)
    table = rng.permutation(240).reshape(4, 60)
    pages, offsets = np.divmod(past[:, None] + np.arange(37), page_size)
    expected = (np.take_along_axis(table, pages, 1) * page_size + offsets).tolist()
    out = ts.paged_slots(tree, 0, lib.array(table), page_size=1)
    given = lib.array(past), lib.strided(table, np.int32)
    assert ts.paged_slots(tree, *given, page_size=page_size, out=out) is out
    assert lib.list(out) == expected
    alone = ts.paged_slots(tree[2], int(past[2]), given[1][2], page_size=page_size)
    assert lib.list(alone) == expected[2]


@pytest.mark.parametrize("table", [[4, 9], [4, 9, -1]])
def test_a_row_without_a_page(lib, table):
    padded, full = lib.tree([1, 2, 0, 0], [0, 0, 2, 3]), lib.tree([1, 2, 3, 4], [0, 0, 0, 0])
    assert lib.list(ts.paged_slots(padded, 2, lib.array(table), page_size=2)) == [18, 19, -1, -1]
    if lib.on_host:
        with pytest.raises(
            ValueError, match=r"block_table(\[2\] must be a page| must have 3 pages)"
        ):
            ts.paged_slots(full, 2, table, page_size=2)
    else:
        assert lib.list(ts.paged_slots(full, 2, lib.array(table), page_size=2)) == [18, 19, -1, -1]


@pytest.mark.parametrize("rest", [(), (5,), (3, 8), (0,)])
@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float64, np.complex64])
def test_gather_path(lib, rng, dtype, rest):
    tree = lib.tree(*plain.random_trees(rng, 4, 9))
    accepted = ts.accept(tree, lib.array(rng.integers(0, 3, (4, 9))))
    accepted = ts.truncate(accepted, limit=lib.array([0, 9, 9, 2]))
    values, expected = rng.integers(1, 99, (4, 9, *rest)).astype(dtype), np.zeros((4, 9, *rest))
    for request, rows in enumerate(lib.numpy(accepted.rows)):
        expected[request, : (rows >= 0).sum()] = values[request, rows[rows >= 0]].real
    found = ts.gather_path(lib.array(values), accepted)
    assert (lib.numpy(found).dtype, lib.list(found)) == (dtype, expected.tolist())
    out = lib.strided(values)
    assert ts.gather_path(lib.strided(values), accepted, out=out) is out
    assert lib.list(out) == expected.tolist()
    assert lib.list(ts.gather_path(lib.array(values[1]), accepted[1])) == expected[1].tolist()


@pytest.mark.parametrize("batch", [1, 3])
def test_flat_logits(lib, rng, batch):
    tree, logits = lib.tree(*plain.random_trees(rng, batch, 9)), rng.random((batch, 9, 3))
    draft, settings = np.full(logits.shape, 1 / 3), {"seed": 1, "position": 2}
    for call, arrays in [
        (ts.accept, [logits.argmax(-1)]),
        (ts.accept_greedy, [logits]),
        (lambda *given: ts.accept_sampled(*given, **settings), [logits]),
        (lambda *given: ts.accept_rejection(*given, **settings, replacement=True), [logits, draft]),
    ]:
        flat = [lib.strided(each.reshape(batch * 9, *each.shape[2:])) for each in arrays]
        assert lib.fields(call(tree, *flat)) == lib.fields(call(tree, *map(lib.array, arrays)))
    with pytest.raises(ValueError, match=rf"or \({9 * batch}, vocabulary\), got \(8, 3\)"):
        ts.accept_greedy(tree, lib.array(logits[0, :8]))


def test_a_top_k_of_minus_one_is_off(lib, rng):
    tree, logits = (
        ts.Tree.empty(1, batch=40, like=lib.array([0])),
        lib.array(rng.random((40, 1, 9))),
    )

    def drawn(top_k):
        seeds = lib.array(np.arange(40))
        return ts.accept_sampled(tree, logits, seed=seeds, position=0, top_k=top_k).tolist()

    assert drawn(-1) == drawn(lib.array([-1, 0] * 20, np.int32)) == drawn(0) != drawn(2)


def test_the_greatest_unsigned_top_k_is_not_minus_one():
    with pytest.raises(ValueError, match="top_k must be in -1"):
        ts.accept_sampled(ts.Tree([0], [0]), [[0.0]], seed=0, position=0, top_k=np.array(2**64 - 1))


@pytest.mark.parametrize("nodes", [9, 1030])
def test_a_budget_gives_each_request_its_own_best_first_tree(lib, rng, nodes):
    table, scores = lib.array(rng.integers(0, 99, (4, 3, 4))), lib.array(-rng.random((4, 3, 4)))
    budget = [0, 9, 4, 1]
    tree = ts.best_first(table, scores, 7, nodes=nodes, budget=lib.array(budget))
    alone = [ts.best_first(table[at], scores[at], 7, nodes=own) for at, own in enumerate(budget)]
    assert lib.fields(tree) == lib.fields(ts.Tree.stack(alone, width=1 + nodes))
