"""Each kernel is accurate to one rounding, and a row's result does not depend on other rows."""

import pytest
import torch
from torch.nn import functional

from tests import plain
from tests.ops.cases import CASES, Case
from treespec.cpu import _kernels
from treespec.ops import _backends, tree_attention

in_each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])


def random(dtype, *shape):
    return torch.randn(shape, generator=torch.manual_seed(sum(shape))).to(dtype)


def assert_rounded(found, exact, dtype, slack=1e-5):
    assert found.dtype == dtype
    torch.testing.assert_close(found.double(), exact, rtol=torch.finfo(dtype).eps, atol=slack)


@in_each_dtype
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [(1, 1, 1), (7, 33, 13), (13, 1100, 50), (5, 31, 3200), (270, 70, 29)],
)
def test_the_product(kernels, dtype, transposed, rows, depth, columns):
    inputs, bias = random(dtype, rows, depth), random(dtype, columns)
    weight = random(dtype, columns, depth) / depth**0.5
    stored = weight.T.contiguous() if transposed else weight
    found = kernels.multiply(inputs, stored, bias, transposed)
    assert_rounded(found, inputs.double() @ weight.double().T + bias.double(), dtype)
    for threads, count in (1, 1), (2, 2), (3, 5), (5, 40):
        torch.set_num_threads(threads)
        parts = [kernels.multiply(each, stored, bias, transposed) for each in inputs.split(count)]
        assert torch.equal(torch.cat(parts), found)


@in_each_dtype
def test_the_product_reads_views_and_keeps_a_nan_in_its_row_or_column(kernels, dtype):
    inputs, weight = random(dtype, 37, 2, 3).permute(1, 2, 0), random(dtype, 9, 50)
    weight[:, 37:] = inputs[0, 1, 5] = weight[4, 0] = torch.nan
    found = kernels.multiply(inputs, weight[:, :37], None)
    expected = inputs.double() @ weight[:, :37].double().T
    assert torch.equal(found.isnan(), expected.isnan())
    assert_rounded(found.nan_to_num(), expected.nan_to_num(), dtype)


@in_each_dtype
@pytest.mark.parametrize("size", [2, 38, 70])
def test_norms_rotations_and_activations(kernels, dtype, size):
    inputs, weight, other = 4 * random(dtype, 2, 3, 5, size), *random(dtype, 2, size)
    x, w, o = inputs.double(), weight.double(), other.double()
    normed = x * (x.square().mean(-1, keepdim=True) + 0.01).rsqrt()
    turned = torch.cat([-x[..., size // 2 :], x[..., : size // 2]], -1)
    for kernel, exact in [
        (lambda rows: kernels.rms_norm(rows, weight, 0.01), normed * w),
        (lambda rows: kernels.rms_norm(rows, weight, 0.01, 1), normed * (1 + w)),
        (lambda rows: kernels.rotate(rows, weight, other), x * w + turned * o),
        (lambda rows: kernels.activate(kernels.SILU, rows), functional.silu(x)),
        (lambda rows: kernels.activate(kernels.GELU, rows), functional.gelu(x)),
        (
            lambda rows: kernels.activate(kernels.GELU_TANH, rows),
            functional.gelu(x, approximate="tanh"),
        ),
    ]:
        assert_rounded(found := kernel(inputs), exact, dtype)
        assert torch.equal(kernel(inputs[1, 2, 4]), found[1, 2, 4])


def test_activations_at_the_extremes(kernels):
    inputs = torch.tensor([-3e38, -1e4, -90, -1e-30, 0, 1e-30, 90, 1e4, 3e38])
    for function in kernels.SILU, kernels.GELU, kernels.GELU_TANH:
        torch.testing.assert_close(kernels.activate(function, inputs), inputs.relu())
        assert kernels.activate(function, torch.tensor([torch.nan])).isnan()


@in_each_dtype
@pytest.mark.parametrize("name", CASES)
def test_attention(kernels, name, dtype, monkeypatch):
    monkeypatch.setattr(_backends, "_folded", None)
    Case(dtype, **CASES[name]).check_packed(_backends.attend)


@in_each_dtype
@pytest.mark.parametrize("name", ["plain", "a window", "odd sizes", "a soft cap", "sinks"])
def test_a_row_of_a_tree_attends_as_it_would_alone(kernels, name, dtype):
    case = Case(dtype, **CASES[name])
    arguments, options = case.arguments()
    found = tree_attention(*arguments, **options)
    lone = type(arguments[3])([0], [0])
    for at, past in enumerate(case.past.tolist()[:2]):
        for row in range(11):
            path = plain.path_to(case.parents[at].tolist(), row)
            slots = [*range(past), *(past + each for each in path)]
            cached = case.keys[[at]][:, :, slots], case.values[[at]][:, :, slots]
            query = case.query[[at]][:, :, [row]]
            alone = tree_attention(query, *cached, lone, len(slots) - 1, **options)
            assert torch.equal(alone[0, 0], found[at, row])


@in_each_dtype
@pytest.mark.parametrize("name", ["plain", "no groups", "everything"])
def test_a_few_queries_get_the_bits_that_they_get_among_many(kernels, name, dtype):
    case = Case(dtype, **CASES[name] | {"width": 16, "pasts": (47, 130, 300), "dim": 32})
    case.keys[0, 0, 40] = case.values[2, 1, 301] = torch.nan
    (query, keys, values, tree, past), options = case.arguments()
    expected = tree_attention(query, keys, values, tree, past, **options)
    for width in 1, 2, 3, 4, 7:
        few = type(tree)(*[case.parents[:, :width]] * 2)
        found = tree_attention(query[:, :, :width], keys, values, few, past, **options)
        torch.testing.assert_close(found, expected[:, :width], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda x, w, b: (x.double(), w.double(), None),
        lambda x, w, b: (x.half(), w, b),
        lambda x, w, b: (x, w, b.half()),
        lambda x, w, b: (x, w, b[:3]),
        lambda x, w, b: (x[:, :7], w, b),
        lambda x, w, b: (x[:0], w, b),
        lambda x, w, b: (x, w.to("meta"), b),
        lambda x, w, b: (x, w.to_sparse(), b),
        lambda x, w, b: (x[:, ::2], w[:, ::2], b),
        lambda x, w, b: (torch._neg_view(x), w, b),
        lambda x, w, b: (x.numpy(), w, b),
    ],
)
def test_odd_arguments_are_left_to_torch(spoil):
    arguments = torch.ones(3, 8), torch.ones(4, 8), torch.ones(4)
    assert _kernels.multiply(*arguments).tolist() == [[9] * 4] * 3
    assert _kernels.multiply(*spoil(*arguments)) is None


@pytest.mark.parametrize(("starts", "past"), [([0, 3], 2), ([0, 2], 5), ([0, 2], -1), ([1, 2], 2)])
def test_rows_outside_their_arrays_are_left_to_torch(starts, past):
    def attend(starts, past):
        layout = torch.tensor(starts), torch.tensor([past]), torch.tensor([0]), *[None] * 4
        cache = torch.ones(1, 1, 6, 4)
        return _kernels.attend(torch.ones(1, 1, 2, 4), cache, cache, layout, (1, None, None))

    assert attend([0, 2], 4) is not None
    assert attend(starts, past) is None
