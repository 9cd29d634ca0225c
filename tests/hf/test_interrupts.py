"""Ctrl-C at any line of a call leaves the caller's cache holding a prefix of the text."""

import copy
import gc
import itertools
import linecache
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf

import treespec
from tests.hf import families
from tests.hf.comparing import assert_same_cache
from tests.hf.families import Decoys, prompt
from treespec.hf import generate
from treespec.targets._transformers import CACHE

SOURCE = str(Path(treespec.__file__).parent)
WATCHED = "_call.py", "targets/_tree.py", "_chain.py", "_cache.py", "targets/_kv.py"


LAYERS = {
    "gemma3_text": {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]},
    "falcon_h1": {"num_hidden_layers": 1},
    "gpt_neo": {},
}


class Interrupter:
    """Raises at the given line, and notes when each line ran."""

    def __init__(self, when=-1):
        self.when, self.count, self.times = when, 0, {}

    def __call__(self, frame, event, _):
        name = frame.f_code.co_filename
        if not (name.startswith(SOURCE) and name.endswith(WATCHED)):
            return None
        # Skip `with _lock` lines. A trace function can raise between the end of the block and the
        # lock's release, but a real signal is never handled there.
        if event == "line" and "with _lock" not in linecache.getline(name, frame.f_lineno):
            self.count += 1
            self.times.setdefault((name, frame.f_lineno), []).append(self.count)
            if self.count == self.when:
                raise KeyboardInterrupt
        return self

    def run(self, function):
        outer = sys.gettrace()
        sys.settrace(self)
        try:
            function()
        finally:
            sys.settrace(outer)


@pytest.mark.parametrize(
    ("kind", "method"), [("gemma3_text", "tree"), ("falcon_h1", "tree"), ("gpt_neo", "chain")]
)
@pytest.mark.long
def test_at_every_line(kind, method):
    model, inputs = families.build(kind, **LAYERS[kind]), prompt(2, 9)
    text, prefixes = model.generate(**inputs, max_new_tokens=7), {}
    for length in range(9, 16):
        cache = prefixes[length] = hf.DynamicCache(config=model.config)
        model.generate(**inputs, max_new_tokens=length - 8, **{CACHE: cache})

    def decode():
        drafter = Decoys(text[:, 9:], method == "tree")
        generate(model, **inputs, max_new_tokens=7, drafter=drafter, nodes=20, **{CACHE: cache})

    for _ in range(2):  # The first call also runs the probe.
        cache = hf.DynamicCache(config=model.config)
        (noted := Interrupter()).run(decode)
    lengths = set()
    for when in sorted(each[-1] for each in noted.times.values()):
        cache = hf.DynamicCache(config=model.config)
        with pytest.raises(KeyboardInterrupt):
            Interrupter(when).run(decode)
        if cache.layers[-1].is_initialized:
            lengths.add(length := cache.get_seq_length())
            assert_same_cache(cache, prefixes[length])
    assert {9, 15} <= lengths
    gc.collect()
    assert not torch.overrides._get_current_function_mode_stack()
    assert torch.equal(model.generate(**inputs, max_new_tokens=7), text)


@pytest.mark.parametrize("kind", ["llama", *LAYERS])
@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("passes", [0, 1, 3])
@pytest.mark.filterwarnings("ignore:treespec decodes")
def test_half_way_through_a_pass(kind, hooked, passes, monkeypatch):
    """The first pass is the prefill of a second turn. A hook leaves the model without drafts."""
    model, mask = families.build(kind), torch.ones(1, 40, dtype=torch.long)
    text = model.generate(**prompt(1, 20), max_new_tokens=20)
    cache, drafter = hf.DynamicCache(config=model.config), Decoys(text[:, 20:], kind != "gpt_neo")
    generate(model, text[:, :9], attention_mask=mask[:, :9], max_new_tokens=1, **{CACHE: cache})
    last = [each for each in model.modules() if type(each).__name__.endswith("MLP")][1]
    forward, calls = type(last).forward, itertools.count()

    def failing(module, *inputs):
        if module is last and next(calls, None) is None:
            raise KeyboardInterrupt
        return forward(module, *inputs)

    if hooked:
        model.register_forward_hook(lambda *_: None)
    monkeypatch.setattr(type(last), "forward", failing)
    options = {"attention_mask": mask[:, :20], "drafter": drafter, CACHE: copy.deepcopy(cache)}
    generate(model, text[:, :20], max_new_tokens=20, nodes=20, **options)  # It probes the patch.
    calls = iter(range(passes))
    options |= {"drafter": Decoys(text[:, 20:], kind != "gpt_neo"), CACHE: cache}
    with pytest.raises(KeyboardInterrupt):
        generate(model, text[:, :20], max_new_tokens=20, nodes=20, **options)
    monkeypatch.undo()
    length, expected = cache.get_seq_length(), hf.DynamicCache(config=model.config)
    assert length >= (20 if passes else 9)
    model(text[:, :length], **{CACHE: expected})
    assert_same_cache(cache, expected, families.ROUNDING)


def test_an_error_in_the_prefill_leaves_a_static_cache_whole():
    model, text = families.build("gemma3_text"), prompt(1, 20)["input_ids"]
    caches = [hf.StaticCache(model.config, 30) for _ in range(2)]
    for cache in caches:
        model.generate(text[:, :9], max_new_tokens=1, **{CACHE: cache})
    model.model.layers[-1].register_forward_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        generate(model, text, max_new_tokens=5, row_hooks=True, **{CACHE: caches[0]})
    assert_same_cache(*caches, atol=0)
