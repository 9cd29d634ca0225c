"""Ctrl-C at any line of a call leaves the caller's cache holding a prefix of the text."""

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
from treespec.modeling._transformers import CACHE

SOURCE = str(Path(treespec.__file__).parent)
WATCHED = "_decoding.py", "_target.py", "modeling/_cache.py", "_states.py", "_swapping.py"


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
        # A signal is not handled between a lock's block and its release, where a trace is.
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
    assert torch.equal(model.generate(**inputs, max_new_tokens=7), text)
