import copy
import pickle

import pytest
import torch

from tests.hf import tiny
from tests.hf.tiny import PROMPT
from treespec.core import _linear
from treespec.hf import generate, prepack


@torch.no_grad()
def assert_same_logits(model, expected):
    torch.testing.assert_close(model(PROMPT).logits, expected(PROMPT).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
@pytest.mark.parametrize("product", ["by_panels", "by_onednn", "transposed"])
def test_a_prepacked_model_is_the_same_model(family, product, monkeypatch):
    if product != "by_panels":
        monkeypatch.setattr(_linear, "PANEL_COLUMNS", 0)
    if product == "transposed":
        monkeypatch.setattr(torch.ops, "mkldnn", None)
    stock = tiny.build(family)
    for name, parameter in stock.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter)
    model = prepack(prepack(copy.deepcopy(stock)))
    assert model.lm_head.forward.product.__qualname__.startswith(product)
    assert_same_logits(model, stock)
    assert model.state_dict().keys() == stock.state_dict().keys()
    expected = stock.generate(PROMPT, max_new_tokens=20)
    assert torch.equal(generate(model, PROMPT, max_new_tokens=20), expected)


def test_a_prepacked_model_follows_its_weights():
    model, other = prepack(tiny.build("llama")), tiny.build("llama", seed=1)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin.load_state_dict(other.state_dict())
        assert_same_logits(twin, other)
    assert_same_logits(model, tiny.model("llama"))
    model.load_state_dict(other.state_dict())
    assert_same_logits(model, other)
    for each in (model, other):
        each.lm_head.weight.data *= 2
    assert_same_logits(model, other)
    for each in (model, other):
        each.lm_head.weight.data[7] = 1
    assert_same_logits(prepack(model), other)
    assert_same_logits(model.double(), other.double())
    model.float()(PROMPT).logits.sum().backward()
    assert model.lm_head.weight.grad.any()


@pytest.mark.parametrize("threads", [1, 3])
@torch.no_grad()
def test_a_rows_result_does_not_depend_on_the_others(threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    layer, rows = prepack(torch.nn.Linear(70, 200)), torch.randn(70, 64).T
    torch.testing.assert_close(layer(rows), rows @ layer.weight.T + layer.bias)
    assert torch.equal(layer(rows), torch.stack([layer(row) for row in rows]))


@torch.no_grad()
def test_odd_inputs_go_to_the_stock_layer():
    layer, rows = prepack(torch.nn.Linear(8, 4)), torch.randn(3, 8)
    torch.testing.assert_close(torch.vmap(layer)(rows), layer(rows))
    torch.testing.assert_close(layer(torch._neg_view(-rows)), layer(rows))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        layer(rows[:, :7])
