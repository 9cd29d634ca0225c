"""The 4-bit copy of a model, and its passes on the target's KV cache."""

import gc
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from tests import plain
from tests.cpu.described import DESCRIBED, ODD, small
from tests.cpu.four_bits import in_bytes, packed
from tests.cpu.test_invariance import TEXT, logits_of
from tests.hf import tiny
from tests.hf.families import Decoys
from treespec.core._tree import Tree
from treespec.cpu._program import Unsupported
from treespec.hf import Engine, generate
from treespec.targets._transformers import CACHE
from treespec.targets.cpu._copy import FourBitCopy
from treespec.targets.cpu._model import CpuModel
from treespec.targets.cpu._target import CpuTarget

PARENTS = [0, 0, 0, 1, 3, 2, 4, 6, 7, 8, 9, 10]  # deeper than the models' windows
WIDTHS = 1, 3, 4, 12  # of the tree in each call
TOKENS = np.random.default_rng(0).integers(1, 101, (3, len(PARENTS)))


def described(model):
    return CpuModel.of(model.get_base_model() if hasattr(model, "peft_config") else model)


def drafted(target, copy, live, widths=WIDTHS):
    """The live slots' logits for the whole tree, ``[live, N, V]``, from one call for each width."""
    parts = []
    for earlier, width in zip([0, *widths], widths, strict=False):
        tree = Tree(TOKENS[: len(live), :width], [PARENTS[:width]] * len(live))
        parts.append(target.draft(copy, tree, width - earlier, live).view(live.sum(), -1, 101))
    return torch.cat(parts, 1)


def before_each_pass(monkeypatch, work):
    """Calls `work` with the target and its live slots, before it reserves room for a pass."""
    reserve, is_inside = CpuTarget.reserve, []

    def hooked(target, past, live, width):
        if not is_inside:
            is_inside.append(True)
            work(target, live)
            is_inside.clear()
        return reserve(target, past, live, width)

    monkeypatch.setattr(CpuTarget, "reserve", hooked)


def rounded(family, monkeypatch):
    """The model with the numbers of its copy as weights, whose products round their inputs."""
    model, copied, linear = small(family), set(), nn.functional.linear
    for name, module in model.named_modules():
        is_copied = type(module) is nn.Linear and "lora_" not in name
        for part, weight in list(module.named_parameters(recurse=False)):
            if (is_copied and part == "weight") or name.endswith("experts"):
                setattr(module, part, nn.Parameter(torch.tensor(packed(weight)[1]).float()))
                copied.add(getattr(module, part).untyped_storage().data_ptr())

    def product(rows, weight, bias=None):
        if weight.untyped_storage().data_ptr() in copied:
            rows = torch.tensor(in_bytes(rows.flatten(0, -2).numpy())).float().view_as(rows)
        return linear(rows, weight, bias)

    monkeypatch.setattr(nn.functional, "linear", product)
    return model


@torch.no_grad()
def assert_drafts_as_the_rounded_model(family, monkeypatch):
    model, found = small(family), []
    copy, lengths = FourBitCopy(described(model)), [37, 9, 20]
    mask = torch.arange(37) >= 37 - torch.tensor(lengths)[:, None]

    def work(target, live):
        found.append(drafted(target, copy, live))
        assert torch.equal(drafted(target, copy, live, WIDTHS[-1:]), found[0])
        assert torch.equal(drafted(target, copy, np.array([True, False, True])), found[0][::2])

    before_each_pass(monkeypatch, work)
    options = {"max_new_tokens": 2, "eos_token_id": None, "nodes": 0}
    generate(model, TEXT.repeat(3, 1), attention_mask=mask.long(), **options)
    reference, errors = rounded(family, monkeypatch), []
    for slot, length in enumerate(lengths):
        for path in (plain.path_to(PARENTS, leaf) for leaf in (5, 11)):
            cache = getattr(model(TEXT[:, -length:], use_cache=True), CACHE)
            expected = reference(torch.tensor(TOKENS[slot, path])[None], **{CACHE: cache}).logits[0]
            errors += (found[0][slot, path] - expected).norm(dim=1) / expected.norm(dim=1)
    # An input may be rounded the other way now and then.
    assert max(errors) < 0.05
    assert np.median(errors) < 1e-5


@pytest.mark.parametrize("family", DESCRIBED)
def test_it_gives_the_logits_of_the_rounded_model(family, monkeypatch):
    assert_drafts_as_the_rounded_model(family, monkeypatch)


def test_with_each_instruction_set(kernels, monkeypatch):
    assert_drafts_as_the_rounded_model("qwen3_moe", monkeypatch)


def draft_wrongly(monkeypatch, model):
    """Drafts before each pass, and leaves NaN in every place of the cache that the drafts wrote."""
    copy, calls = FourBitCopy(described(model)), []

    def work(target, live):
        table = model.get_input_embeddings().weight.data
        kept = table.clone()
        table.fill_(torch.nan)
        calls.append(drafted(target, copy, live))
        table.copy_(kept)

    before_each_pass(monkeypatch, work)
    return calls


@pytest.mark.parametrize("family", DESCRIBED)
def test_drafts_change_no_bit_of_the_targets_logits(family, monkeypatch):
    model, count = small(family, torch.bfloat16), 150 if family == "qwen3" else 12
    text, mask = TEXT.repeat(2, 1), torch.ones(2, 37, dtype=torch.long)
    mask[0, :5] = mask[1, 33] = 0
    options = {"attention_mask": mask, "max_new_tokens": count, "eos_token_id": None}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    answers = generate(model, text, nodes=0, **options).sequences[:, -count:]

    def logits():
        ways = {"nodes": 0}, {"nodes": 6, "drafter": Decoys(answers)}
        return torch.stack(
            [torch.stack(generate(model, text, **options, **w).logits) for w in ways]
        )

    expected, calls = logits(), draft_wrongly(monkeypatch, model)
    assert torch.equal(logits(), expected)
    assert calls


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5_text"])
def test_a_free_slot_keeps_its_cache(family, monkeypatch):
    def chats():
        engine = Engine(model, max_batch=2, nodes=0)
        first = engine.add(TEXT[0], max_new_tokens=3, cache_key=1)
        other = engine.add(TEXT[0].flip(0), max_new_tokens=160, logprobs=1)
        while engine.busy:
            engine.step()
        again = engine.add(
            [*TEXT[0].tolist(), *first.tokens, 5], cache_key=1, max_new_tokens=9, logprobs=1
        )
        while engine.busy:
            engine.step()
        return again.cached_tokens, again.logprobs, other.logprobs

    model = small(family)
    expected, calls = chats(), draft_wrongly(monkeypatch, model)
    assert chats() == expected
    assert expected[0]
    assert {len(each) for each in calls} == {1, 2}


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_drafts_leave_changing_frequencies_alone(kind, monkeypatch):
    rope = {"rope_type": kind, "rope_theta": 100.0, "factor": 2.0}
    if kind == "longrope":
        rope |= {"short_factor": [1.0] * 7, "long_factor": [3.0] * 7}
        rope |= {"original_max_position_embeddings": 44}
    limit = 44 if kind == "dynamic" else 88
    model = tiny.build("llama", **ODD, rope_parameters=rope, max_position_embeddings=limit)
    decode, copy = partial(generate, model, nodes=0), FourBitCopy(described(model))
    expected, calls = logits_of(decode, TEXT, 5)[0], []

    def work(target, live):
        frequencies = model.model.rotary_emb.inv_freq.clone()
        calls.append(drafted(target, copy, live))
        assert torch.equal(model.model.rotary_emb.inv_freq, frequencies)

    before_each_pass(monkeypatch, work)
    assert torch.equal(logits_of(decode, TEXT, 5)[0], expected)
    assert calls


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.weight[3, 4].add_(1),
        lambda layer: layer.weight.data.mul_(1.01),
        lambda layer: layer.weight.data.neg_(),
        lambda layer: setattr(layer.weight, "data", layer.weight.flip(0)),
        lambda layer: setattr(layer, "weight", nn.Parameter(2 * layer.weight)),
        lambda layer: layer.load_state_dict({"weight": 2 * layer.weight}),
        lambda layer: layer.load_state_dict({"weight": 2 * layer.weight}, assign=True),
    ],
)
@torch.no_grad()
def test_it_notices_changed_weights(change):
    model = small("qwen3")
    cpu_model = described(model)
    copy = FourBitCopy(cpu_model)
    generate(model, TEXT, max_new_tokens=3)
    assert not copy.is_stale(cpu_model)
    assert not copy.is_stale(described(model))
    change(model.model.layers[1].mlp.up_proj)
    for each in cpu_model, described(model):
        assert copy.is_stale(each)
        assert copy.fits(each)


def test_weights_without_version_counters():
    with torch.inference_mode():
        cpu_model = described(small("llama"))
        copy = FourBitCopy(cpu_model)
        assert not copy.is_stale(cpu_model)
        cpu_model.model.lm_head.weight.mul_(2)
    assert copy.is_stale(cpu_model)


def test_a_copy_of_other_shapes_is_refused(monkeypatch):
    model, copy = small("llama"), FourBitCopy(described(small("phi3")))
    assert not copy.fits(described(model))
    before_each_pass(monkeypatch, lambda target, live: drafted(target, copy, live))
    with pytest.raises(Unsupported, match="stand-in"):
        generate(model, TEXT, max_new_tokens=3)


def test_its_size():
    sizes = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 512, "head_dim": 16}
    model = tiny.build("llama", **sizes, tie_word_embeddings=True).bfloat16()
    size = FourBitCopy.size_for(described(model))
    assert size == FourBitCopy(described(model)).nbytes
    assert 0.27 < size / sum(each.nbytes for each in model.parameters()) < 0.29


def test_neither_keeps_the_other_alive(monkeypatch):
    model, targets = small("llama"), []
    copies = [FourBitCopy(described(model)) for _ in range(2)]
    with monkeypatch.context() as patch:
        before_each_pass(patch, lambda *a: targets.append(a[0]) or drafted(a[0], copies[1], a[1]))
        generate(model, TEXT, max_new_tokens=3)
    copy, weight = weakref.ref(copies.pop()), weakref.ref(model.lm_head.weight)
    assert copy() is None
    assert not targets[0]._copies
    model = None
    targets.clear()
    gc.collect()
    assert weight() is None
