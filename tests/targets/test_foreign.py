"""Code that a user has changed runs as it is written, and stock code keeps its shortcuts."""

import sys
from functools import partial

import pytest
import torch
import transformers as hf
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers.models.gemma3 import modeling_gemma3
from transformers.models.llama import modeling_llama

from tests.cpu.described import FAMILIES, small
from tests.cpu.test_invariance import TEXT, logits_of
from tests.hf import families
from tests.hf.families import Decoys
from tests.targets.patching import called_by, patch
from treespec.hf import Stats, generate
from treespec.targets._shortcuts import Shortcuts
from treespec.targets._verdict import Verdict, verdict_on

pytestmark = pytest.mark.filterwarnings("ignore:treespec decodes")


def method_if_exact(model, count=6, text=TEXT):
    """Asserts that the logits are those of plain decoding, and returns how it drafted."""
    (expected, answer), stats = logits_of(model.generate, text, count), Stats()
    decode = partial(generate, model, nodes=12, drafter=Decoys(answer), stats=stats)
    found = logits_of(decode, text, count)[0]
    torch.testing.assert_close(found, expected, atol=1e-4 * expected.abs().max(), rtol=0)
    return stats.method


def sweep(family, is_new):
    model, changed = small(family), 0
    before = logits_of(model.generate, TEXT, 1)[0]
    assert method_if_exact(model) == "tree"
    for owner, name in called_by(model, TEXT):
        model = small(family) if is_new else model
        assert verdict_on(model).is_stock
        with pytest.MonkeyPatch.context() as monkeypatch:
            patch(monkeypatch, owner, name)
            try:
                method_if_exact(model)
            except AssertionError as error:
                raise AssertionError(f"{owner.__name__}.{name} was ignored") from error
            changed += not torch.equal(logits_of(model.generate, TEXT, 1)[0], before)
    assert changed > 15


@pytest.mark.parametrize("is_new", [pytest.param(True, marks=pytest.mark.long), False])
@pytest.mark.parametrize(
    "family", [pytest.param(f, marks=[pytest.mark.long] * (f != "llama")) for f in FAMILIES]
)
def test_every_function_of_a_pass_is_patched_in_turn(family, is_new):
    sweep(family, is_new)


def test_the_sweep_fails_if_patches_are_overlooked(monkeypatch):
    monkeypatch.setattr("treespec.targets._shortcuts.verdict_on", lambda _: Verdict(()))
    with pytest.raises(AssertionError, match="was ignored"):
        sweep("llama", is_new=False)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_verdict_sees_every_function_of_a_familys_own_file(family):
    model = small(family)
    own = [
        (owner, name)
        for owner, name in called_by(model, TEXT)
        if getattr(owner, "__module__", owner.__name__).startswith(("transformers.models", "peft"))
    ]
    assert len(own) >= 5
    for owner, name in own:
        assert verdict_on(model).is_stock
        with pytest.MonkeyPatch.context() as monkeypatch:
            patch(monkeypatch, owner, name)
            assert not verdict_on(model).is_stock, name


def test_a_functions_code_is_replaced_in_place(monkeypatch):
    model = small("llama")
    method_if_exact(model)
    monkeypatch.setattr(modeling_llama.rotate_half, "__code__", (lambda x: x).__code__)
    method_if_exact(model)


def test_one_of_the_librarys_functions_in_place_of_another(monkeypatch):
    monkeypatch.setattr(functional, "silu", functional.relu)
    assert method_if_exact(small("llama")) == "tree"


def test_a_subclass_of_a_norm():
    class Shifted(modeling_gemma3.Gemma3RMSNorm):
        def _norm(self, x):
            return super()._norm(x + 0.5)

    model = small("gemma3_text")
    model.model.layers[1].input_layernorm.__class__ = Shifted
    assert method_if_exact(model) == "tree"


def test_a_mode():
    class Steering(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            return result + 0.1 if func is functional.linear else result

    model = small("llama")
    with Steering():
        method_if_exact(model)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("q_norm", modeling_llama.LlamaRMSNorm(14).eval()),
        ("scaling", None),
        ("scaling", 0.9),
        ("layer_idx", 1),
        ("o_proj", torch.nn.Identity().eval()),
    ],
)
def test_an_attribute_that_changes_between_calls(name, value):
    model = small("llama")
    method_if_exact(model)
    setattr(model.model.layers[1].self_attn, name, value)
    assert method_if_exact(model) == "tree"


def test_weights_that_are_replaced_between_calls():
    model = small("lora")
    for change in (model.disable_adapter_layers, model.enable_adapter_layers, model.merge_adapter):
        method_if_exact(model)
        change()
    model.lm_head.weight.data = model.lm_head.weight.data.flip(0)
    assert method_if_exact(model) == "tree"
    assert Shortcuts(model.get_base_model()).cpu_model


@pytest.mark.parametrize(("window", "method"), [(50, "plain"), (5000, "tree")])
def test_a_patch_that_shows_only_in_a_long_text(monkeypatch, window, method):
    """The patched attention counts cache indices, which are not a tree's positions."""
    stock = functional.scaled_dot_product_attention

    def windowed(query, key, value, attn_mask=None, **options):
        if key.shape[2] > window:
            value = value * (torch.arange(key.shape[2]) >= key.shape[2] - window)[:, None]
        return stock(query, key, value, attn_mask, **options)

    monkeypatch.setattr(functional, "scaled_dot_product_attention", windowed)
    model = small("llama")
    assert method_if_exact(model, text=TEXT[:, :8]) == "tree"
    assert method_if_exact(model, count=40) == method


def test_remote_code_keeps_its_trees(tmp_path):
    small("llama").save_pretrained(tmp_path)
    (tmp_path / "own.py").write_text(
        "from transformers import LlamaForCausalLM\n"
        "class Own(LlamaForCausalLM):\n"
        "    def forward(self, input_ids, position_ids=None, **options):\n"
        "        outputs = super().forward(input_ids, position_ids=position_ids, **options)\n"
        "        outputs.logits = outputs.logits.flip(-1)\n"
        "        return outputs\n"
    )
    config = hf.AutoConfig.from_pretrained(tmp_path)
    config.auto_map = {"AutoModelForCausalLM": "own.Own"}
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(hf.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
        monkeypatch.setattr(hf.AutoModelForCausalLM, "register", lambda *_, **__: None)
        monkeypatch.setattr(sys, "path", list(sys.path))
        model = hf.AutoModelForCausalLM.from_pretrained(
            tmp_path, config=config, trust_remote_code=True
        )
    assert not verdict_on(model).is_stock
    assert method_if_exact(model) == "tree"


@pytest.mark.parametrize("family", ["llama", "exaone4", "qwen3_next", "gpt2"])
def test_nothing_is_changed_for_other_threads(family):
    """It looks at the classes, the functions and the model whenever a `forward` begins."""
    model = families.build(family)
    files = [sys.modules[type(each).__module__] for each in model.modules()]
    owners = [*{*files, *map(type, model.modules())}, functional, *model.modules(), model.config]

    def looks():
        return [{name: id(value) for name, value in vars(each).items()} for each in owners]

    model.generate(TEXT % 90, max_new_tokens=2)
    before, seen, outer = looks(), [], sys.getprofile()

    def look(frame, event, _):
        if event == "call" and frame.f_code.co_name == "forward" and len(seen) < 400:
            seen.append(looks() == before)

    generate(model, TEXT % 90, max_new_tokens=2)
    sys.setprofile(look)
    try:
        generate(model, TEXT % 90, max_new_tokens=4)
    finally:
        sys.setprofile(outer)
    assert set(seen) == {True}
