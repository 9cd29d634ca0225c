"""The real JAX and MLX, whose arrays are immutable and have dtypes that NumPy lacks."""

import numpy as np
import pytest

import treespec as ts

pytestmark = [pytest.mark.long, pytest.mark.large]


@pytest.fixture(params=["jax.numpy", "mlx.core"])
def xp(request, long_packages):
    return long_packages(request.param)


@pytest.fixture
def tree(xp):
    return ts.Tree(xp.array([2, 3, 4]), xp.array([0, 0, 0]))


@pytest.mark.parametrize("name", ["bfloat16", "float16", "float32", "int8", "complex64"])
def test_gathered_values_keep_their_dtype(xp, tree, name):
    values = xp.arange(6).reshape(3, 2).astype(getattr(xp, name))
    path = ts.gather_path(values, ts.accept(tree, [4, 1, 5]))
    beams = ts.unpack(values, xp.array([[1], [2]]))
    assert path.dtype == beams.dtype == values.dtype
    assert (path.tolist(), beams.tolist()) == ([[0, 1], [4, 5], [0, 0]], [[[2, 3]], [[4, 5]]])


def test_eight_bit_floats_are_gathered(long_packages):
    jnp = long_packages("jax.numpy")
    found = ts.unpack(jnp.array([0.5, 1.5], jnp.float8_e4m3fn), [[1, 0]])
    assert (found.dtype, found.tolist()) == (jnp.float8_e4m3fn, [[1.5, 0.5]])


@pytest.mark.parametrize("name", ["bool_", "bfloat16", "float16", "float32"])
def test_the_librarys_dtypes_name_a_mask(xp, tree, name):
    dtype = getattr(xp, name)
    mask = ts.attention_mask(tree, 1, dtype=dtype)
    visible, hidden = (True, False) if name == "bool_" else (0, float(xp.finfo(dtype).min))
    assert (mask.dtype, mask[2].tolist()) == (dtype, [visible, visible, hidden, visible])


def test_bfloat16_logits_are_accepted(xp, tree):
    logits = xp.array(np.eye(6, dtype=np.float32)[[4, 1, 5]]).astype(xp.bfloat16)
    assert ts.accept_greedy(tree, logits).tolist() == [4, 5]


def test_an_array_is_never_written(xp, tree):
    cache = xp.arange(6.0)[:, None]
    with pytest.raises(ValueError, match=r"cache must be writable, got .* immutable"):
        ts.compact_kv(cache, ts.accept(tree, [4, 1, 5]), past=1)
    with pytest.raises(ValueError, match="out must be writable"):
        ts.bit_mask(tree, out=xp.zeros((3, 1), xp.int32))
    assert cache[:, 0].tolist() == [0, 1, 2, 3, 4, 5]


def test_a_refill_does_not_change_a_field_that_was_already_read(long_packages):
    jax = long_packages("jax")
    with jax.enable_x64():  # Otherwise JAX narrows the integers, which is a copy.
        # JAX shares only memory that is aligned to 64 bytes, which some of these trees have.
        trees = [ts.Tree(jax.numpy.array([2, 3, 4]), [0, 0, 0]) for _ in range(64)]
        earlier = [tree.tokens for tree in trees]
        for tree in trees:
            assert tree.assign([5, 6, 7], [0, 0, 0]).tokens.tolist() == [5, 6, 7]
        assert [tokens.tolist() for tokens in earlier] == [[2, 3, 4]] * 64


def test_llama_cpps_batch_comes_from_any_library(xp, tree):
    assert ts.formats.to_llama_cpp(tree, xp.array(4)).positions == [4, 5, 5]
