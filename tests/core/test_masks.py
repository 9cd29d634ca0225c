import numpy as np
import pytest

from tests import plain
from tests.libraries import FLOATS, finfo
from tests.plain import PARENTS, TOKENS
from treespec import Tree, attention_mask, bit_mask, position_ids


@pytest.mark.parametrize("width", plain.WIDTHS)
def test_masks_match_a_plain_loop(lib, rng, width):
    tokens, parents = plain.random_trees(rng, 3, width)
    tree = lib.tree(tokens, parents)
    expected = np.stack([plain.attention_mask(each) for each in parents])
    np.testing.assert_array_equal(lib.numpy(attention_mask(tree)), expected, strict=True)
    words = lib.numpy(bit_mask(tree))
    assert (words.dtype, words.shape) == (np.int32, (3, width, -(-width // 32)))
    unpacked = np.unpackbits(words.view(np.uint8), axis=-1, bitorder="little")
    np.testing.assert_array_equal(unpacked[..., :width], expected)
    assert not unpacked[..., width:].any()
    positions = lib.numpy(position_ids(tree, lib.array([0, 7, 2**40])))
    np.testing.assert_array_equal(
        positions, expected.sum(-1) - 1 + [[0], [7], [2**40]], strict=True
    )


def test_a_bit_mask_wider_than_a_warp_of_words(lib, rng):
    tokens, parents = plain.random_tree(rng, 1100, padded=False)
    words = lib.numpy(bit_mask(lib.tree(tokens, parents)))
    unpacked = np.unpackbits(words.view(np.uint8), axis=-1, bitorder="little")
    np.testing.assert_array_equal(unpacked[:, :1100], plain.attention_mask(parents))


@pytest.mark.parametrize("dtype", [bool, *FLOATS])
@pytest.mark.parametrize("padded", [False, True])
def test_every_option_matches_a_plain_loop(lib, rng, dtype, padded):
    for most in (0, 3, 9, 40, 100, 300, 9000):
        width = int(rng.integers(1, 9))
        tokens, parents = plain.random_trees(rng, 2, width)
        past, length = rng.integers(most // 2, most + 1, 2), most + width + int(rng.integers(3))
        padding = rng.random((2, most)) < 0.7 if padded else [None, None]
        for window in (None, 1, 2, int(rng.integers(1, most + 5))):
            expected = np.stack(
                [
                    plain.attention_mask(parents[i], past[i], length, padding[i], window)
                    for i in (0, 1)
                ]
            )
            if dtype is not bool:
                expected = np.where(expected, 0, finfo(dtype).min).astype(dtype)
            make = lib.strided if window == 2 else lib.array
            out = make(np.ones_like(expected))
            attention_mask(
                lib.tree(tokens, parents),
                lib.array(past),
                length=length,
                padding_mask=lib.array(padding) if padded else None,
                window=window,
                out=out,
            )
            assert lib.numpy(out).tobytes() == expected.tobytes()


def test_a_window_counts_positions_not_rows(lib):
    mask = lib.numpy(attention_mask(lib.tree(TOKENS, PARENTS), 6, window=4))
    assert np.flatnonzero(mask[4]).tolist() == [5, 6, 7, 10]


def test_padded_slots_are_hidden(lib):
    tree = lib.tree(TOKENS, PARENTS)
    mask = lib.numpy(attention_mask(tree, 5, padding_mask=lib.array([0, 0, 1, 1, 1])))
    assert plain.bits(mask[:, :5]) == ["00111"] * 5
    assert lib.list(position_ids(tree, 3)) == [3, 4, 5, 4, 5]


def test_a_float16_mask_stays_finite(lib):
    mask = lib.numpy(attention_mask(lib.tree(TOKENS, PARENTS), dtype=np.float16))
    assert (mask.dtype, np.unique(mask).tolist()) == (np.float16, [-65504, 0])


def test_an_empty_batch(lib):
    tree = Tree.empty(4, batch=0, like=lib.array([0]))
    assert lib.numpy(attention_mask(tree, 3)).shape == (0, 4, 7)
    assert lib.numpy(bit_mask(tree)).shape == (0, 4, 1)
    assert lib.numpy(position_ids(tree)).shape == (0, 4)


@pytest.mark.large
@pytest.mark.long
def test_a_mask_of_more_than_two_billion_elements(lib):
    past = 2**30
    mask = attention_mask(lib.tree([1, 2, 3], [0, 0, 0]), past)
    assert lib.list(mask[:, past - 1 :]) == [[1, 1, 0, 0], [1, 1, 1, 0], [1, 1, 0, 1]]


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"past": -1}, ValueError, "past must be in"),
        ({"past": 1.0}, TypeError, "past must be an integer"),
        ({"past": [1]}, ValueError, "unless length is given"),
        ({"past": 3, "length": 7}, ValueError, r"3 \+ 5, got 7"),
        ({"past": 3, "padding_mask": [1, 1]}, ValueError, r"shape \(3,\), got \(2,\)"),
        ({"window": 0}, ValueError, "window"),
        ({"dtype": np.int32}, TypeError, "dtype must be bool"),
        ({"out": np.zeros((5, 6), bool)}, ValueError, r"out must have shape \(5, 5\)"),
        ({"out": np.zeros((5, 5), int)}, TypeError, "out must be bool"),
        ({"out": np.broadcast_to(True, (5, 5))}, ValueError, "writable"),
    ],
)
def test_bad_options_are_named(options, error, cause):
    with pytest.raises(error, match=cause):
        attention_mask(Tree(TOKENS, PARENTS), **options)
