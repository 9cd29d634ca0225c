import copy
import pickle
import subprocess
import sys

import pytest
import torch

from tests.hf import tiny
from tests.hf.tiny import PROMPT
from treespec.hf import enable, generate, prepack


@torch.no_grad()
def assert_same_logits(model, expected):
    torch.testing.assert_close(model(PROMPT).logits, expected(PROMPT).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_a_prepacked_model_is_the_same_model(family):
    stock = tiny.build(family)
    for name, parameter in stock.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter)
    model = prepack(prepack(copy.deepcopy(stock)))
    with torch.no_grad(), torch.profiler.profile() as profile:
        found = model(PROMPT).logits
    operations = {each.name for each in profile.events()}
    assert "aten::embedding" in operations
    assert not operations & {"aten::linear", "aten::addmm"}
    torch.testing.assert_close(found, stock(PROMPT).logits, atol=1e-4, rtol=0)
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
    assert_same_logits(model, other)
    assert_same_logits(model.double(), other.double())
    model.float()(PROMPT).logits.sum().backward()
    assert model.lm_head.weight.grad.any()


def test_the_models_own_passes_stay_stock():
    model = tiny.build("llama").bfloat16()
    with torch.no_grad():
        before = model(PROMPT).logits
        enable(model).generate(PROMPT, max_new_tokens=5)
        assert torch.equal(model(PROMPT).logits, before)
    assert torch.nn.Linear.forward.__module__ == "torch.nn.modules.linear"


@pytest.mark.large
def test_enable_and_prepack_keep_no_copy_of_the_weights():
    script = """if True:
        import resource, torch, treespec.hf
        from tests.hf import tiny
        sizes = {"hidden_size": 1024, "intermediate_size": 8192, "num_hidden_layers": 4}
        torch.set_default_dtype(torch.bfloat16)
        treespec.hf.generate(tiny.build("llama"), tiny.PROMPT, max_new_tokens=9)
        model = tiny.build("llama", **sizes)
        def peak():
            return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        before = peak()
        treespec.hf.prepack(treespec.hf.enable(model)).generate(tiny.PROMPT, max_new_tokens=9)
        print((peak() - before) / model.get_memory_footprint())
    """
    growth = subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, check=True)
    assert float(growth.stdout) < 0.05


@torch.no_grad()
def test_odd_inputs_go_to_the_stock_layer():
    layer, rows = prepack(torch.nn.Linear(8, 4)), torch.randn(3, 8)
    torch.testing.assert_close(torch.vmap(layer)(rows), layer(rows))
    torch.testing.assert_close(layer(torch._neg_view(-rows)), layer(rows))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        layer(rows[:, :7])
