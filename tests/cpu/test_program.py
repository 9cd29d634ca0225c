"""A `Program` refuses what would make its C code read or write outside a tensor."""

import numpy as np
import pytest
import torch

from tests.cpu.described import small
from treespec.cpu import _kernels
from treespec.cpu._program import Program, Unsupported
from treespec.targets.cpu import _families
from treespec.targets.cpu._model import CpuModel

TABLE, WEIGHT = torch.randn(2, 7, 5, generator=torch.manual_seed(0))


def run(tokens=(6, 0, 2), scored=(2, 0), shape=(2, 7), weight=WEIGHT, caches=()):
    program, out = Program(), torch.empty(shape)
    rows = program.select(program.embed(TABLE, "rows"), "scored")
    program.multiply(rows, [(weight, None, "out")])
    program.run(3, np.array(tokens), np.array(scored), {"out": out}, list(caches))
    return out


def test_it_scores_the_chosen_rows():
    torch.testing.assert_close(run(), TABLE[[2, 6]] @ WEIGHT.T)


@pytest.mark.parametrize(
    ("wrong", "error"),
    [
        ({"tokens": (7, 0, 0)}, IndexError),
        ({"tokens": (-1, 0, 0)}, IndexError),
        ({"tokens": (0, 0)}, Unsupported),
        ({"scored": (3, 0)}, IndexError),
        ({"shape": (1, 7)}, Unsupported),
        ({"shape": (2, 6)}, Unsupported),
        ({"weight": WEIGHT[:, :4]}, Unsupported),
        ({"weight": WEIGHT.half()}, Unsupported),
        ({"weight": WEIGHT.T.contiguous().T}, Unsupported),
        ({"caches": [None]}, Unsupported),
    ],
)
def test_bad_input(wrong, error):
    with pytest.raises(error):
        run(**wrong)


@pytest.mark.parametrize("change", [torch.clone, torch.t, lambda t: t[:4], torch.flatten])
def test_it_notices_a_weight_that_moves(change):
    program, table = Program(), torch.nn.Parameter(TABLE[:5].clone())
    program.embed(table, "rows")
    assert program.is_current()
    table.data = change(table.data)
    assert not program.is_current()


def test_a_wrong_description_is_not_used(monkeypatch):
    model = small("granite")
    assert CpuModel.of(model)
    monkeypatch.setattr("treespec.targets.cpu._model._checked", {})
    monkeypatch.setitem(_families.FAMILIES, "Granite", _families.Family())
    assert CpuModel.of(model) is None


@pytest.mark.usefixtures("kernels")
def test_a_product_by_groups():
    rows, weights = torch.randn(9, 37), torch.randn(4, 11, 37).mT
    expected = torch.cat(
        [each @ w for each, w in zip(rows.split([2, 0, 6, 1]), weights, strict=True)]
    )
    torch.testing.assert_close(_kernels.multiply_groups(rows, weights, [2, 2, 8, 9]), expected)
    assert _kernels.multiply_groups(rows, weights, [2, 1, 8, 9]) is None
    assert _kernels.multiply_groups(rows, weights, [2, 2, 8, 10]) is None
