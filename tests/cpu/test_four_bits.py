"""Packing weights into 4 bits, and their product with inputs in 8 bits."""

import numpy as np
import pytest
import torch

from tests.cpu.four_bits import in_bytes, in_groups, packed
from tests.cpu.test_kernels import assert_rounded, in_each_dtype, random
from treespec.cpu._four_bits import FourBits, packed_size
from treespec.cpu._program import Program, Unsupported


def multiply(inputs, *layers):
    """The products of `inputs` with each (matrix, bias), as one job."""
    program, rows = Program(), len(inputs)
    program.multiply(program.embed(inputs, "rows"), [(*each, at) for at, each in enumerate(layers)])
    outputs = [inputs.new_empty(rows, matrix.shape[0]) for matrix, _ in layers]
    program.run(rows, np.arange(rows), (), dict(enumerate(outputs)), [])
    return torch.cat(outputs, 1)


@in_each_dtype
@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [(1, 1, [1]), (7, 33, [13, 1, 40]), (4, 1100, [50, 17]), (3, 31, [3210]), (270, 70, [29, 3])],
)
def test_the_product(kernels, dtype, rows, depth, columns):
    inputs, biases = random(dtype, rows, depth), [random(dtype, each) for each in columns]
    inputs[-1, :32] = 0
    weights = [packed(random(dtype, each, depth) / depth**0.5) for each in columns]
    layers = [(matrix, bias) for (matrix, _), bias in zip(weights, biases, strict=True)]
    exact = in_bytes(inputs.float().numpy()) @ np.concatenate([each for _, each in weights]).T
    found = multiply(inputs, *layers)
    assert_rounded(found, torch.from_numpy(exact) + torch.cat(biases).double(), dtype)
    for threads, count in (1, 1), (2, 2), (3, 5), (5, 40):
        torch.set_num_threads(threads)
        parts = [multiply(each, *layers) for each in inputs.split(count)]
        assert torch.equal(torch.cat(parts), found)


def test_the_largest_sums_do_not_overflow(kernels):
    matrix, numbers = packed(torch.ones(2, 64))
    found = multiply(torch.tensor([[1.0], [-1]]).repeat(1, 64), (matrix, None))
    np.testing.assert_allclose(found, [numbers.sum(1), -numbers.sum(1)], rtol=1e-5)


@in_each_dtype
@pytest.mark.parametrize("size", [1e-4, 0.02, 100])
def test_packing_is_closer_than_exact_steps_between_each_groups_ends(kernels, dtype, size):
    weight = (size * random(dtype, 3, 37, 200))[:, 2:, 8:]
    groups = in_groups(weight.flatten(0, 1).double().numpy())
    low, step = groups.min(-1, keepdims=True), np.ptp(groups, axis=-1, keepdims=True) / 15
    rounded = np.rint((groups - low) / step) * step + low
    error = np.linalg.norm(packed(weight)[1] - weight.double().numpy())
    assert error < 0.96 * np.linalg.norm(rounded - groups)


def test_odd_weights_spoil_only_their_own_groups(kernels):
    weight = random(torch.float32, 6, 64)
    expected = packed(weight)[1]
    weight[:4, 3], weight[4, :32] = torch.tensor([torch.nan, torch.inf, -torch.inf, 3e38]), 0
    found = packed(weight)[1]
    assert np.isfinite(found).all()
    assert np.abs(found[4, :32]).max() < 1e-7
    np.testing.assert_array_equal(found[:, 32:], expected[:, 32:])
    np.testing.assert_array_equal(found[5], expected[5])


def test_bad_input():
    weight, size = torch.ones(3, 40), packed_size((3, 40))
    for wrong in weight.double(), weight[0], weight.T.contiguous().T, weight.to("meta"):
        with pytest.raises(ValueError, match="plain float matrix"):
            FourBits(wrong, np.empty(size, np.uint8))
    for memory in np.empty(size - 1, np.uint8), np.empty(size + 1, np.uint8)[1:]:
        with pytest.raises(ValueError, match="the memory"):
            FourBits(weight, memory)
    matrix = packed(weight)[0]
    for layers in [packed(weight[:, :39])[0]], [packed(weight[None])[0]], [matrix, weight]:
        with pytest.raises(Unsupported):
            multiply(weight, *((each, None) for each in layers))
