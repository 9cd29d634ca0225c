import numpy as np
import pytest

from tests import plain
from tests.plain import PARENTS, TOKENS
from treespec import Accepted, Tree, accept, compact_kv, compact_paged_kv


def path(lib, rows, width):
    rows = [*rows, *[-1] * (width - len(rows))]
    return Accepted(lib.array(rows), lib.array(rows), sum(row >= 0 for row in rows))


def random_paths(lib, rng, batch, width):
    paths = [[0, *np.flatnonzero(rng.random(width - 1) < 0.6) + 1] for _ in range(batch)]
    rows = lib.array([each + [-1] * (width - len(each)) for each in paths])
    return paths, Accepted(rows, rows, lib.array([len(each) for each in paths]))


def test_the_accepted_rows_are_kept(lib):
    cache = lib.array(np.arange(8.0)[:, None])
    compact_kv(cache, accept(lib.tree(TOKENS, PARENTS), lib.array([10, 21, 0, 0, 7])), 3)
    assert lib.numpy(cache)[:6, 0].tolist() == [0, 1, 2, 3, 4, 7]


def test_overlapping_moves(lib):
    cache = lib.array(np.arange(9))
    compact_kv(cache, path(lib, [0, 2, 3], 4), 0, axis=0)
    assert lib.list(cache) == [0, 2, 3, 3, 4, 5, 6, 7, 8]


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32, np.complex128])
@pytest.mark.parametrize("layout", ["dense", "strided", "transposed"])
def test_layers_match_a_plain_loop(lib, rng, dtype, layout):
    paths, accepted = random_paths(lib, rng, 3, 7)
    past = [0, 5, 2]
    # These make more distinct layouts than one launch can hold.
    layers = [rng.integers(0, 99, (3, 2, 12, size)).astype(dtype) for size in (1, 3, 4, 8, 300, 8)]
    make = {
        "dense": lib.array,
        "strided": lib.strided,
        "transposed": lambda layer: lib.array(layer.swapaxes(1, 2)).swapaxes(1, 2),
    }[layout]
    cache = [make(layer) for layer in layers]
    compact_kv([cache[:2], tuple(cache[2:])], accepted, lib.array(past))
    for layer, found in zip(layers, cache, strict=True):
        for request, (rows, start) in enumerate(zip(paths, past, strict=True)):
            layer[request, :, start : start + len(rows)] = layer[request][:, np.add(rows, start)]
        np.testing.assert_array_equal(lib.numpy(found), layer)


@pytest.mark.parametrize("layers", [184, 185, 2000])
def test_many_layers(lib, layers):
    cache = lib.array(np.tile(np.arange(4), (layers, 1)))
    compact_kv([cache[layer] for layer in range(layers)], path(lib, [0, 2, 3], 4), 0, axis=0)
    assert lib.list(cache) == [[0, 2, 3, 3]] * layers


def test_an_array_that_layers_share_moves_once(lib):
    cache = lib.array(np.arange(4))
    compact_kv([cache, cache[:]], path(lib, [0, 2, 3], 4), 0, axis=0)
    assert lib.list(cache) == [0, 2, 3, 3]


@pytest.mark.parametrize("axis", [0, (0, 2)])
def test_a_paged_cache_matches_a_plain_loop(lib, rng, axis):
    paths, accepted = random_paths(lib, rng, 3, 6)
    slots = rng.permutation(24)[:18].reshape(3, 6)
    flat = rng.random((24, 2, 5)).astype(np.float32)

    def stored(values):
        return values if axis == 0 else values.reshape(6, 4, 2, 5).swapaxes(1, 2)

    cache = lib.array(stored(flat))
    compact_paged_kv(cache, accepted, lib.array(slots, np.int32), axis=axis)
    for rows, own in zip(paths, slots, strict=True):
        flat[own[: len(rows)]] = flat[own[rows]]
    np.testing.assert_array_equal(lib.numpy(cache), stored(flat))


def test_a_bad_layer_leaves_every_layer_untouched():
    accepted = accept(Tree(TOKENS, PARENTS), [10, 21, 0, 0, 7])
    good, frozen = np.arange(5.0)[:, None], np.zeros((5, 1))
    frozen.flags.writeable = False
    with pytest.raises(ValueError, match=r"writable.*array 1 of 2"):
        compact_kv([good, frozen], accepted, 0)
    with pytest.raises(ValueError, match=r"0 \+ 4, got 4 slots"):
        compact_kv([good, np.zeros((4, 1))], accepted, 0)
    with pytest.raises(ValueError, match=r"slots\[4\] must be a slot in 0..4, got 5"):
        compact_paged_kv(good, accepted, [0, 1, 2, 3, 5])
    with pytest.raises(TypeError, match="a list cannot change in place"):
        compact_kv([[0.0]] * 5, accepted, 0)
    assert good.ravel().tolist() == [0, 1, 2, 3, 4]


def test_a_batched_cache_needs_its_batch_first(lib, rng):
    accepted = accept(lib.tree(*plain.random_trees(rng, 2, 3)), lib.array(np.zeros((2, 3), int)))
    with pytest.raises(ValueError, match="batch of 2 on axis 0"):
        compact_kv(lib.array(np.zeros((3, 5, 4))), accepted, 0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("layers", [2, 3])
@pytest.mark.parametrize(("batch_axis", "axis"), [(0, -2), (1, -2), (2, 1), (-1, 0), (-3, 3)])
def test_the_batch_may_be_on_any_axis(lib, rng, layers, batch_axis, axis):
    paths, accepted = random_paths(lib, rng, 3, 7)
    past, values = [0, 5, 2], rng.random((3, 12, layers, 3, 4))
    cache = lib.array(np.moveaxis(values, (0, 1), (batch_axis, axis)))
    compact_kv(cache, accepted, lib.array(past), axis=axis, batch_axis=batch_axis)
    for own, rows, start in zip(values, paths, past, strict=True):
        own[start : start + len(rows)] = own[np.add(rows, start)]
    np.testing.assert_array_equal(np.moveaxis(lib.numpy(cache), (batch_axis, axis), (0, 1)), values)


@pytest.mark.parametrize("shape", [(3, 3, 2, 8, 4), (3, 2, 3, 2, 8, 4)])
def test_a_stack_of_layers_whose_batch_axis_is_in_doubt_is_refused(lib, rng, shape):
    cache = lib.array(values := rng.random(shape))
    with pytest.raises(ValueError, match="has that size too: pass batch_axis"):
        compact_kv(cache, random_paths(lib, rng, 3, 7)[1], 0)
    assert lib.list(cache) == values.tolist()


def test_as_many_heads_as_requests_is_never_guessed_in_silence(lib, rng):
    _, accepted = random_paths(lib, rng, 3, 7)
    values = rng.random((3, 3, 8, 4))
    guessed, told = [lib.array(values), lib.array(values)], lib.array(values)
    with pytest.warns(RuntimeWarning, match="has that size too: pass batch_axis") as caught:
        compact_kv(guessed, accepted, 0)
    assert [each.filename for each in caught] == [__file__]
    compact_kv(told, accepted, 0, batch_axis=0)
    assert lib.list(guessed[0]) == lib.list(told) != values.tolist()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("shape", [(3, 2, 3, 3), (1, 1, 3, 4)])
def test_a_batch_axis_that_is_in_no_doubt_needs_no_name(rng, shape):
    accepted = accept(Tree(*plain.random_trees(rng, shape[0], 3)), np.zeros((shape[0], 3), int))
    compact_kv(np.zeros(shape), accepted, 0)


def test_a_bad_batch_axis_is_named(rng):
    accepted = accept(Tree(*plain.random_trees(rng, 2, 3)), np.zeros((2, 3), int))
    cache = np.zeros((4, 2, 5, 4))
    for batch_axis, cause in [
        (None, r"batch of 2 on axis 0 \(batch_axis\)"),
        (2, "its slots on another"),
        (4, "batch_axis must be an axis of a cache"),
    ]:
        with pytest.raises(ValueError, match=cause):
            compact_kv(cache, accepted, 0, batch_axis=batch_axis)
    with pytest.raises(TypeError, match="batch_axis must be an integer"):
        compact_kv(cache, accepted, 0, batch_axis="1")
    with pytest.raises(ValueError, match="accepted has no batch"):
        compact_kv(cache, accepted[0], 0, batch_axis=1)
