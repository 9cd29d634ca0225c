"""A real model, in float32."""

import pytest
import torch
from transformers import DynamicCache

import treespec as ts
from bench.models import SMALL_MODEL, encode, load, prompts
from tests import plain
from treespec.hf import Stats, generate
from treespec.targets._transformers import CACHE

pytestmark = pytest.mark.large


@pytest.fixture(scope="module")
def smollm():
    return load(SMALL_MODEL, torch.float32)


@torch.no_grad()
def test_a_step_equals_its_paths_run_alone(smollm):
    model, tokenizer = smollm
    *prompt, root = tokenizer.encode("The fourth planet from the sun")
    texts = [" is a red one", " is reddish when seen", " is a dark one"]
    beams = torch.tensor([tokenizer.encode(text)[:4] for text in texts])
    tree, cache = ts.pack_beams(beams, root, width="fit").tree, DynamicCache()
    model(torch.tensor([prompt]), **{CACHE: cache})
    logits = model(
        tree.tokens[None],
        attention_mask=ts.attention_mask(tree, len(prompt), dtype=model.dtype)[None, None],
        position_ids=ts.position_ids(tree, len(prompt))[None],
        **{CACHE: cache},
    ).logits[0]
    for row in range(tree.width):
        path, fresh = plain.path_to(tree.parents.tolist(), row), DynamicCache()
        alone = model(torch.tensor([prompt + tree.tokens[path].tolist()]), **{CACHE: fresh})
        torch.testing.assert_close(logits[row], alone.logits[0, -1], atol=1e-3, rtol=0)

    rows = path + [-1] * (tree.width - len(path))
    assert path != list(range(len(path)))
    arrays = [(layer.keys, layer.values) for layer in cache.layers]
    ts.compact_kv(arrays, ts.Accepted(rows, rows, len(path)), len(prompt))
    cache.crop(len(path) - tree.width)
    for kept, expected in zip(cache.layers, fresh.layers, strict=True):
        torch.testing.assert_close(
            (kept.keys, kept.values), (expected.keys, expected.values), atol=1e-3, rtol=0
        )


@pytest.mark.long
def test_the_text_equals_plain_decoding_at_two_tokens_a_pass(smollm):
    (model, tokenizer), stats, chosen = smollm, Stats(), prompts("report")[:8]
    batch, options = encode(tokenizer, chosen), {"max_new_tokens": 64, "do_sample": False}
    expected = model.generate(**batch, **options)
    for prompt, text in zip(
        chosen, expected[:, batch["input_ids"].shape[1] :].tolist(), strict=True
    ):
        inputs = encode(tokenizer, [prompt])
        found = generate(model, **inputs, **options, nodes=8, stats=stats)[
            0, inputs["input_ids"].shape[1] :
        ]
        assert found.tolist() + [tokenizer.pad_token_id] * (len(text) - len(found)) == text
    assert stats.tokens_per_pass >= 2


def test_a_batch_and_a_sample_equal_plain_decoding(smollm):
    model, tokenizer = smollm
    for count, sampled in ((2, False), (1, True)):
        options = {**encode(tokenizer, prompts("report")[2::4][:count]), "do_sample": sampled}
        texts = []
        for decode in (type(model).generate, generate):
            torch.manual_seed(0)
            texts.append(decode(model, **options, max_new_tokens=24))
        assert torch.equal(*texts)
