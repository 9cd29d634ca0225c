from contextlib import nullcontext

import pytest
import torch

from treespec import ops


def operands(dtype, rows=(2, 9)):
    generator = torch.Generator().manual_seed(0)
    shapes = (*rows, 200), (70, 200), (70,)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
@pytest.mark.parametrize("rows", [(), (0,), (5,), (2, 9)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_it_is_torchs_product(dtype, rows, mode):
    given = operands(dtype, rows)
    for used in given, given[:2], [given[0][..., ::2], given[1][:, ::2]]:
        with mode():
            found = ops.linear(*used)
        expected = torch.nn.functional.linear(*(each.double() for each in used)).to(dtype)
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=2 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_rows_bits_depend_neither_on_the_other_rows_nor_on_the_mode(dtype):
    inputs, weight, bias = operands(dtype, (33,))
    weight = torch.nn.Parameter(weight)
    with torch.no_grad():
        alone = torch.stack([ops.linear(row, weight, bias) for row in inputs])
        assert torch.equal(ops.linear(inputs, weight, bias), alone)
    compiled = torch.compile(ops.linear, fullgraph=True, backend="aot_eager")
    for function in ops.linear, compiled:
        found = function(inputs, weight, bias)
        assert torch.equal(found, alone)
        assert not found.requires_grad


def test_the_operator_passes_opcheck():
    torch.library.opcheck(torch.ops.treespec.linear.default, tuple(operands(torch.float32)))


def test_another_device_gets_torchs_product():
    assert ops.linear(*(each.to("meta") for each in operands(torch.float32))).shape == (2, 9, 70)


@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
def test_bad_input_is_named(mode):
    inputs, weight, bias = operands(torch.float32)
    freed = weight.clone()
    freed.untyped_storage().resize_(0)
    for given, kind, cause in [
        ((inputs.numpy(), weight), TypeError, "inputs must be a torch tensor"),
        ((inputs, None), TypeError, "weight must be a torch tensor"),
        ((inputs, weight, 1.0), TypeError, "bias must be a torch tensor"),
        ((inputs.long(), weight.long()), TypeError, "inputs must be floats"),
        ((inputs, weight.half()), TypeError, "weight must be torch.float32 like inputs"),
        ((inputs, weight, bias.double()), TypeError, "bias must be torch.float32"),
        ((inputs, weight.to("meta")), TypeError, "weight must have memory"),
        ((inputs, freed), TypeError, "weight must have memory"),
        ((inputs, weight.T), ValueError, r"got \(2, 9, 200\) and \(200, 70\)"),
        ((inputs[0, 0, 0], weight), ValueError, "inputs must be"),
        ((inputs, weight, bias[:1]), ValueError, r"bias must have shape \(70,\)"),
    ]:
        with mode(), pytest.raises(kind, match=cause):
            ops.linear(*given)
