"""Tests of the C API. They run against the checkout, and in CI also against an installed wheel."""

import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import ml_dtypes  # noqa: F401  It gives NumPy its bfloat16.
import numpy as np
import pytest

import treespec

pytestmark = pytest.mark.builds

GUARD = 77  # what a result holds before the call, and what lies after the scratch


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Follows the manual's recipe, in a folder outside the checkout."""
    folder = tmp_path_factory.mktemp("downstream")
    for name in "setup.py", "downstream.pyx", "wrappers.pyx":
        shutil.copy(Path(__file__).with_name(name), folder)
    subprocess.run([sys.executable, "setup.py", "build_ext", "--inplace"], cwd=folder, check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        return import_module("downstream"), import_module("wrappers")


@pytest.fixture
def c(built):
    return built[1]


def test_a_downstream_cython_extension(built):
    tokens, target = np.array([5, 10, 20, 11, 21]), np.array([10, 21, 0, 0, 7])
    assert built[0].step(b"2,2", tokens, target) == (0, [0, 1, 4], [10, 21, 7])
    assert built[0].step(b"2,5", tokens, target) == (2, [], [])


@pytest.mark.parametrize(("language", "standard"), [("c", "c99"), ("c++", "c++11")])
def test_the_header_stands_alone(language, standard):
    flags = [f"-std={standard}", "-Wall", "-Wextra", "-Werror", "-pedantic", "-fsyntax-only"]
    command = ["gcc", *flags, f"-I{treespec.get_include()}", f"-x{language}", "-"]
    done = subprocess.run(command, input=b"#include <treespec/treespec.h>\n", capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (1, 1), (5, 4), (33, 3), (1025, 6)])
def test_beams_merge_as_in_python(c, shape):
    rng = np.random.default_rng(0)
    beams = rng.integers(0, 3, shape) * (2**31 - 1)
    scratch = np.full(c.beam_scratch(shape[0]) + 1, GUARD, np.int32)
    rows = np.full(shape, GUARD)
    assert c.prefix_tree(beams, *shape, scratch, rows) == c.OK
    np.testing.assert_array_equal(rows, treespec.prefix_tree(beams))
    for lengths in None, rng.integers(0, shape[1] + 1, shape[0]):
        for width in 1, 6, 1 + beams.size:
            fields, size = np.full((3, width), GUARD), np.array(GUARD)
            assert (
                c.pack_beams(beams, lengths, *shape, 9, width, scratch, fields, rows, size) == c.OK
            )
            tree, beam_rows = treespec.pack_beams(beams, 9, lengths=lengths, width=width)
            np.testing.assert_array_equal(fields, [tree.tokens, tree.parents, tree.depths])
            np.testing.assert_array_equal(rows, beam_rows)
            assert size == tree.sizes
    assert scratch[-1] == GUARD


@pytest.mark.parametrize("width", [1, 7, 33, 70])
def test_masks_are_pythons(c, width):
    rng = np.random.default_rng(0)
    tree = treespec.pack_beams(rng.integers(0, 3, (12, 5)), 9, width=width).tree
    words = np.full_like(treespec.bit_mask(tree), GUARD)
    assert c.bit_mask(tree.parents, width, words) == c.OK
    np.testing.assert_array_equal(words, treespec.bit_mask(tree))
    padding, length = np.array([0, 1, 0, 1, 1], np.uint8), width + 8
    for dtype, kind in c.MASK_TYPES.items():
        for hidden, window in (None, None), (padding, None), (None, 3), (padding, 4):
            expected = treespec.attention_mask(
                tree, 5, length=length, dtype=dtype, padding_mask=hidden, window=window
            )
            mask = np.full_like(expected, GUARD)
            sizes = width, 5, length, hidden, window or 0
            assert c.attention_mask(tree.parents, tree.depths, *sizes, kind, mask) == c.OK
            assert mask.tobytes() == expected.tobytes()


def test_bad_input_gets_a_status_and_nothing_is_written(c):
    beams, out = np.array([[1, 2], [1, 3]]), np.full((3, 8), GUARD)
    scratch, rows = np.zeros(c.beam_scratch(2), np.int32), np.zeros(2, int)

    def pack(beams=beams, lengths=None, root=0, width=5):
        return c.pack_beams(beams, lengths, 2, 2, root, width, scratch, out, out, out)

    def mask(width=2, past=1, length=3, window=0, kind=c.MASK_TYPES["bool"]):
        return c.attention_mask(rows, rows, width, past, length, None, window, kind, out)

    shapes = (-1, 2), (2, -1), (257, 256), (2**32, 2**32)
    sizes = [c.prefix_tree(beams, *shape, scratch, out) for shape in shapes]
    sizes += [pack(width=0), pack(width=65537), pack(lengths=np.array([1, 3]))]
    sizes += [c.bit_mask(rows, 0, out), mask(width=0), mask(past=-1), mask(past=2)]
    sizes += [mask(length=1), mask(length=2**62), mask(window=-1), mask(kind=0)]
    tokens = [c.prefix_tree(-beams, 2, 2, scratch, out), pack(beams << 32), pack(root=-1)]
    assert (set(sizes), set(tokens), set(out.flat)) == ({c.BAD_SIZE}, {c.BAD_TOKEN}, {GUARD})
