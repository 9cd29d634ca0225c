"""A model that drafts for itself through its 4-bit copy."""

import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
import transformers as hf

from tests.hf import families, tiny
from tests.hf.test_known_text import END, matcher
from tests.hf.tiny import BATCH, PROMPT
from treespec import TreeShape
from treespec.cpu import _kernels
from treespec.decode import _stats
from treespec.decode._runner import Runner
from treespec.drafters import Merged, SuffixLookup
from treespec.hf import Engine, Stats, disable, enable, generate, load_drafter
from treespec.speculation import _planner
from treespec.targets._records import record_of
from treespec.targets._transformers import CACHE
from treespec.targets.cpu import _kept_copy
from treespec.targets.cpu._copy import FourBitCopy
from treespec.targets.cpu._target import CpuTarget

pytestmark = pytest.mark.skipif(not _kernels.is_available(), reason="needs the CPU's kernels")
V = 12_000


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """Makes up the time: a pass takes 1 and a little for each row, and the copy's a third."""
    made = SimpleNamespace(now=0.0, draft=1 / 3, drafts=0, copies=0)
    run, draft, make = Runner.run, CpuTarget.draft, FourBitCopy.__init__

    def running(runner, tree, as_tensors, rows, live):
        verified = run(runner, tree, as_tensors, rows, live)
        made.now += 1 + rows / 25
        runner.watch.lap("verify")
        return verified

    def drafting(*given):
        made.now, made.drafts = made.now + made.draft, made.drafts + 1
        return draft(*given)

    def making(*given):
        made.now, made.copies = made.now + 10, made.copies + 1
        make(*given)

    monkeypatch.setattr(Runner, "run", running)
    monkeypatch.setattr(CpuTarget, "draft", drafting)
    monkeypatch.setattr(FourBitCopy, "__init__", making)
    monkeypatch.setattr(_kept_copy, "monotonic", lambda: made.now)
    for module in _planner, _stats:
        monkeypatch.setattr(module, "perf_counter", lambda: made.now)
    return made


def build(kind="llama", seed=0, dtype=torch.bfloat16, **settings):
    """A model whose text seldom repeats, and which is about as sure of a token as a real one."""
    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 16}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": V}
    sizes |= {"eos_token_id": None, "pad_token_id": 0, "tie_word_embeddings": False}
    config = hf.AutoConfig.for_model(kind, **sizes | {"initializer_range": 0.08} | settings)
    model = hf.AutoModelForCausalLM.from_config(config).eval()
    model.model.embed_tokens.weight.data.normal_()
    model.lm_head.weight.data.normal_(0, 0.8)
    return model.to(dtype)


def decode(model, inputs=PROMPT, tokens=80, **options):
    stats, inputs = Stats(), inputs if isinstance(inputs, dict) else {"input_ids": inputs}
    torch.manual_seed(3)
    return generate(model, **inputs, max_new_tokens=tokens, stats=stats, **options), stats


CASES = {
    "greedy": {},
    "seeded": {"do_sample": True, "seed": 5, "temperature": 0.8, "top_k": 0},
    "seeded, top-p": {"do_sample": True, "seed": 5, "top_p": 0.9},
    "torch": {"do_sample": True, "top_k": 0},
    "torch, top-p": {"do_sample": True, "temperature": 0.7, "top_p": 0.9},
    "torch, in lockstep": {"do_sample": True, "logits_processor": [lambda _, scores: scores]},
    "a penalty": {"repetition_penalty": 1.05},
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("inputs", [PROMPT, {k: v[:2] for k, v in BATCH.items()}], ids=["1", "2"])
def test_by_default_it_gives_the_same_text_in_far_fewer_passes(case, inputs):
    model = build()
    expected, plain = decode(model, inputs, nodes=0, **CASES[case])
    state = torch.get_rng_state()
    found, stats = decode(model, inputs, **CASES[case])
    assert torch.equal(found, expected)
    assert torch.equal(torch.get_rng_state(), state)
    assert stats.sources["self"] > 0.7 * stats.passes
    assert stats.passes < 0.55 * min(
        plain.passes, decode(model, inputs, drafter="lookup", **CASES[case])[1].passes
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("kind", ["llama", "mistral"], ids=["full", "a window"])
@pytest.mark.parametrize("is_wrong", [False, True], ids=["a true copy", "a wrong copy"])
def test_every_bit_of_the_logits_and_the_cache_is_the_same(kind, dtype, is_wrong):
    model = build(kind, dtype=dtype, **{"sliding_window": 6} if kind == "mistral" else {})
    options = {"return_dict_in_generate": True, "output_logits": True, "tokens": 40}
    expected, _ = decode(model, BATCH, nodes=0, **options)
    if is_wrong:
        other = build(
            kind, seed=1, dtype=dtype, **{"sliding_window": 6} if kind == "mistral" else {}
        )
        decode(other, drafter="self", tokens=4)
        record_of(model).four_bit.copy = record_of(other).four_bit.copy
        record_of(model).four_bit.check = lambda *_, **__: None
    found, stats = decode(model, BATCH, drafter="self", **options)
    assert stats.sources["self"]
    assert (stats.drafted < 10) == is_wrong
    assert torch.equal(torch.stack(found.logits), torch.stack(expected.logits))
    for ours, theirs in zip(found[CACHE].layers, expected[CACHE].layers, strict=True):
        assert torch.equal(ours.keys[..., -5:, :], theirs.keys[..., -5:, :])


def test_with_a_grammar_and_a_prediction():
    model = build(vocab_size=tiny.VOCABULARY)
    options = {"grammar": matcher("([a-h]{3}jk){12}"), "eos_token_id": END}
    expected, _ = decode(model, nodes=0, **options)
    prediction = expected[0, PROMPT.shape[1] :].clone()
    prediction[::4] = 2
    found, stats = decode(model, drafter="self", prediction=prediction, **options)
    assert torch.equal(found, expected)
    assert stats.sources.keys() == {"self", "lookup", "grammar", "prediction"}


def test_in_an_engine_with_a_cached_prefix_and_free_slots():
    model, stats = build(), Stats()
    engine, text = Engine(model, max_batch=5, stats=stats), PROMPT[0].tolist()
    for turn in range(2):
        requests = [engine.add([*text, 7 + n], cache_key=1, max_new_tokens=50) for n in range(2)]
        while engine.busy:
            engine.step()
        for n, request in enumerate(requests):
            expected, _ = decode(model, torch.tensor([[*text, 7 + n]]), 50, nodes=0)
            assert request.tokens == expected[0, -50:].tolist()
        assert requests[0].cached_tokens >= 50 * turn
        text += [7, *requests[0].tokens]
    assert stats.sources["self"] > 0.7 * stats.passes


def test_other_code_may_draw_from_the_generator_between_steps():
    class Drawing(hf.StoppingCriteria):
        def __call__(self, input_ids, scores, **_):
            return torch.rand(1 + input_ids.shape[1] % 3)[:1] > 1

    model, options = build(), {"do_sample": True, "stopping_criteria": [Drawing()], "tokens": 30}
    expected, state = decode(model, nodes=0, **options)[0], torch.get_rng_state()
    assert torch.equal(decode(model, drafter="self", **options)[0], expected)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_hybrid_drafts_for_itself():
    model = families.build("qwen3_5_text")
    found, stats = decode(model, drafter="self", tokens=30)
    assert torch.equal(found, decode(model, nodes=0, tokens=30)[0])
    assert stats.sources["self"]


def test_it_does_not_run_where_the_lookup_is_sure(clock):
    model, kept = build(), Merged()
    for _ in range(3):
        before, (_, stats) = clock.drafts, decode(model, drafter=kept, tokens=300)
    assert stats.passes < 30
    assert clock.drafts - before < 15 < before


@pytest.mark.parametrize("seed", range(4))
def test_it_comes_back_after_a_slow_start(clock, seed):
    model, clock.draft = build(seed=seed), 1.5
    decode(model, tokens=60)
    clock.draft = 1 / 3
    decode(model, tokens=100, do_sample=True, seed=0)
    _, stats = decode(model, do_sample=True, seed=1)
    assert stats.sources["self"] > 0.7 * stats.passes


def test_a_copy_that_is_too_slow_costs_under_two_percent(clock):
    model, clock.draft, times = build(), 1.2, []
    decode(model)
    for drafter in None, "lookup":
        began = clock.now
        for seed in range(4):
            decode(model, drafter=drafter, tokens=200, do_sample=True, seed=seed)
        times.append(clock.now - began)
    assert clock.copies == 1
    assert times[0] < 1.02 * times[1]


@pytest.mark.parametrize(
    "options",
    [
        {"drafter": "lookup"},
        {"drafter": SuffixLookup()},
        {"nodes": 7},
        {"shape": TreeShape([2, 1])},
        {"tokens": 9},
        {"inputs": PROMPT.repeat(5, 1), "tokens": 40},
    ],
    ids=["lookup", "own drafter", "nodes", "shape", "short answer", "large batch"],
)
def test_no_copy_is_made_where_it_is_not_wanted(clock, options):
    _, stats = decode(build(), **options)
    assert (clock.copies, "self" in stats.sources) == (0, False)


def test_short_calls_get_a_copy_once_they_have_added_up(clock):
    model = build()
    for _ in range(5):
        decode(model, tokens=9)
    assert clock.copies == 1


def test_by_name_it_drafts_at_once_and_at_a_fixed_size(clock):
    model = build()
    _, stats = decode(model, drafter=load_drafter("self", model), nodes=5, tokens=24)
    assert (clock.copies, stats.sources["self"] >= stats.passes - 2) == (1, True)
    assert stats.tokens_per_pass > 2


def test_by_name_it_is_refused_where_it_cannot_draft():
    with pytest.raises(ValueError, match=r"whole pass in C.*eval mode"):
        decode(tiny.model("gpt2"), drafter="self", tokens=5)
    with pytest.raises(ValueError, match="cannot be combined with shape"):
        decode(build(), drafter="self", shape=TreeShape([1]))


@pytest.mark.parametrize("problem", ["no room", "no memory", "no /proc"])
def test_without_room_the_call_goes_on_without(clock, monkeypatch, problem):
    def failing(*_):
        raise MemoryError if problem == "no memory" else FileNotFoundError

    model = build()
    if problem == "no memory":
        monkeypatch.setattr(FourBitCopy, "__init__", failing)
    else:
        size = sum(each.nbytes for each in model.parameters()) // 4  # under twice the copy
        monkeypatch.setattr(
            _kept_copy, "free_bytes", failing if "proc" in problem else lambda _: size
        )
    found, stats = decode(model)
    assert torch.equal(found, decode(model, nodes=0)[0])
    assert (record_of(model).four_bit.copy, "self" in stats.sources) == (None, False)


def test_it_stays_with_the_model_until_it_is_disabled_or_dropped(clock):
    model = enable(build())
    for _ in range(2):
        model.generate(PROMPT, max_new_tokens=50)
    copy = weakref.ref(record_of(model).four_bit.copy)
    assert clock.copies == 1
    assert copy().nbytes <= sum(each.nbytes for each in model.parameters()) / 3
    disable(model)
    gc.collect()
    assert copy() is None
    for _ in range(2):
        disable(model)
        assert decode(model)[1].sources["self"]
    copy, model = weakref.ref(record_of(model).four_bit.copy), None
    gc.collect()
    assert copy() is None


def test_new_weights_get_a_new_copy(clock):
    decode(model := build())
    model.load_state_dict(build(seed=1).state_dict())
    found, stats = decode(model)
    assert torch.equal(found, decode(model, nodes=0)[0])
    assert (clock.copies, stats.tokens_per_pass > 2) == (2, True)


def test_a_trainer_seldom_waits_for_a_new_copy_and_the_stale_one_still_drafts(clock):
    model = build()
    for _ in range(40):
        found, stats = decode(model, tokens=40)
        for weight in model.parameters():
            weight.data += 0.002 * weight.std() * torch.randn_like(weight)
    assert 2 < clock.copies <= 2 + 0.02 * clock.now / 10
    assert stats.tokens_per_pass > 2
    assert torch.equal(decode(model, tokens=40)[0], decode(model, nodes=0, tokens=40)[0])
    assert found.shape[1] == PROMPT.shape[1] + 40


def test_a_copy_of_other_shapes_is_dropped_at_once(clock):
    model = build()
    for size in V + 8, V + 16, V + 24:
        decode(model)
        model.resize_token_embeddings(size, mean_resizing=False)
    assert torch.equal(decode(model)[0], decode(model, nodes=0)[0])
