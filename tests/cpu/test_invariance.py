"""On a CPU, a token's logits are bit-identical whatever else is in the forward pass."""

from functools import partial

import pytest
import torch
import transformers as hf

from bench.models import SMALL_MODEL, encode, load, prompts, text_of
from tests.cpu.described import DESCRIBED, FAMILIES, small
from tests.hf.families import Decoys
from treespec.cpu import _kernels
from treespec.hf import Engine, Stats, generate
from treespec.targets._transformers import CACHE
from treespec.targets._tree import TreeTarget
from treespec.targets.cpu._angles import AHEAD
from treespec.targets.cpu._model import CpuModel
from treespec.targets.cpu._target import CpuTarget

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
# A recurrent layer rounds a row differently once the rows above it are in its state.
INVARIANT = [each for each in FAMILIES if each != "qwen3_5_text"]
TEXT = torch.randint(1, 101, (1, 37), generator=torch.manual_seed(0))


def logits_of(decode, text, count=20, beside=None, **options):
    """Returns the logits for `text`, and the new tokens of every request.

    With `beside`, `text` is left-padded and runs as the second request of a batch.
    """
    mask = torch.ones_like(text)
    if beside is not None:
        gap = beside.shape[1] - text.shape[1], 0
        text = torch.cat([beside, torch.nn.functional.pad(text, gap)])
        mask = torch.cat([torch.ones_like(beside), torch.nn.functional.pad(mask, gap)])
    options |= {"max_new_tokens": count, "eos_token_id": None, "attention_mask": mask}
    out = decode(text, output_logits=True, return_dict_in_generate=True, **options)
    return torch.stack(out.logits, 1)[-1], out.sequences[:, -count:]


def assert_invariant(model, text, count, nodes=(3, 20, 63)):
    run, stats = partial(logits_of, partial(generate, model), text, count), Stats()
    expected, answer = run(nodes=0)
    longer = torch.cat([text.flip(1), text[:, :10]], 1)
    answers = run(nodes=0, beside=longer)[1]
    cache = hf.DynamicCache(config=model.config)
    generate(model, text[:, :11], max_new_tokens=1, **{CACHE: cache})
    ways = {f"{n} nodes": {"nodes": n, "drafter": Decoys(answer), "stats": stats} for n in nodes}
    ways |= {
        "the default": {},
        "chains": {"nodes": 6, "drafter": Decoys(answer, branches=False)},
        "a padded batch": {"beside": longer, "nodes": 20, "drafter": Decoys(answers)},
        "chunks": {"prefill_chunk_size": 9},
        "a cached prefix": {CACHE: cache},
    }
    threads = torch.get_num_threads()
    try:
        for turn, (name, options) in enumerate(ways.items()):
            torch.set_num_threads(1 + turn % 3)
            assert torch.equal(run(**options)[0], expected), name
    finally:
        torch.set_num_threads(threads)
    assert stats.drafted > 0


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("family", INVARIANT)
def test_small_models(family, dtype):
    assert_invariant(small(family, dtype), TEXT, 20)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "gpt2"])
def test_with_each_instruction_set(kernels, family):
    assert_invariant(small(family, torch.bfloat16), TEXT, 8, nodes=[20])
    model = small(family, torch.float32)
    found = logits_of(partial(generate, model), TEXT, 8)
    torch.testing.assert_close(found, logits_of(model.generate, TEXT, 8), atol=1e-4, rtol=0)


def test_torchs_own_arithmetic_would_fail(monkeypatch):
    monkeypatch.setattr(_kernels, "can_replace_torch", lambda: False)
    monkeypatch.setattr(CpuModel, "of", lambda _: None)
    with pytest.raises(AssertionError, match="nodes"):
        assert_invariant(small("llama", torch.float32), TEXT, 20)


@pytest.mark.parametrize("family", DESCRIBED)
def test_a_whole_pass_gives_the_models_own_logits(family, monkeypatch):
    model = small(family)
    expected, answer = logits_of(model.generate, TEXT)
    targets, verify = [], CpuTarget.verify
    monkeypatch.setattr(CpuTarget, "verify", lambda *a: targets.append(a[0]) or verify(*a))
    found = logits_of(partial(generate, model, nodes=20, drafter=Decoys(answer)), TEXT)[0]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert targets


def test_angles_past_those_computed_ahead():
    model, count = small("gemma3_text"), 2 * AHEAD + 9
    expected, answer = logits_of(model.generate, TEXT, count)
    found = logits_of(partial(generate, model, nodes=9, drafter=Decoys(answer)), TEXT, count)[0]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_an_engine_follows_frequencies_that_are_changed_in_place():
    model = small("llama")
    engine, texts = Engine(model), []
    for _ in range(2):
        request = engine.add(TEXT[0], max_new_tokens=12)
        while engine.busy:
            engine.step()
        assert request.tokens == model.generate(TEXT, max_new_tokens=12)[0, -12:].tolist()
        texts.append(request.tokens)
        model.model.rotary_emb.inv_freq.mul_(0.3)
    assert texts[0] != texts[1]


@pytest.mark.parametrize("family", ["llama", "qwen3"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_whole_pass_gives_the_bits_of_its_parts(family, dtype, monkeypatch):
    decode = partial(generate, small(family, dtype))
    whole = logits_of(decode, TEXT)[0]
    monkeypatch.setattr("treespec.targets.cpu._target.CpuTarget", TreeTarget)
    assert torch.equal(logits_of(decode, TEXT)[0], whole)


def assert_no_further_from_float32(model, texts, count):
    """Checks that treespec's logits are at least as close to float32's as plain `generate`'s are.

    Both decoders are forced to continue with `texts`. The error varies by about 10% from text to
    text, so the comparison needs many texts.
    """
    options = {"prefix_allowed_tokens_fn": lambda at, ids: [texts[at, len(ids)]]}
    options |= {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
    ours, stock = (
        torch.stack(decode(texts[:, :-count], max_new_tokens=count, **options).logits, 1)
        for decode in (partial(generate, model), model.generate)
    )
    with torch.no_grad():
        exact = model.float()(texts[:, :-1]).logits[:, -count:]
    errors = (torch.stack([ours, stock]) - exact).flatten(1, 2).norm(dim=2)
    # In a mixture, the sum is decided by the few rows that rounding sends to another expert.
    is_mixture = hasattr(model.config, "num_experts_per_tok")
    ours, stock = errors.median(1).values if is_mixture else errors.norm(dim=1)
    assert 0 < ours <= stock


@pytest.mark.parametrize("family", FAMILIES)
def test_bfloat16_is_no_further_from_float32_than_stock(family):
    texts = torch.randint(1, 101, (256, 24), generator=torch.manual_seed(0))
    assert_no_further_from_float32(small(family, torch.bfloat16), texts, 4)


@pytest.mark.large
@pytest.mark.parametrize(
    "dtype", ["auto", *(pytest.param(each, marks=pytest.mark.long) for each in DTYPES[::2])]
)
def test_smollm(dtype):
    model, tokenizer = load(SMALL_MODEL, dtype)
    assert_invariant(model, encode(tokenizer, prompts("chat")[:1])["input_ids"], 10, nodes=[20])


@pytest.mark.large
@pytest.mark.long
def test_smollm_is_no_further_from_float32_than_stock():
    model, tokenizer = load(SMALL_MODEL)
    texts = [tokenizer.encode(text_of(each)) for each in prompts("report")]
    texts = torch.tensor([each[:32] for each in texts if len(each) >= 32])
    assert_no_further_from_float32(model, texts, 24)
