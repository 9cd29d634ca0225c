"""Requests that join and leave get what each would get alone."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers as hf

from tests.heads.test_decoding import TINY, load_target
from tests.hf import families, replay, tiny
from tests.hf.comparing import BatchOracle
from tests.hf.planting import plant
from tests.hf.tiny import PROMPT, Recorder
from tests.selection import long_but
from tests.targets.test_switches import build as with_switch
from treespec.drafters import Merged
from treespec.engine import _engine
from treespec.heads._cache import HeadCache
from treespec.heads._drafting import HeadDrafts
from treespec.hf import Engine, Stats, disable, enable, generate, load_drafter
from treespec.targets import _kv
from treespec.targets._cache import Loan

pytestmark = pytest.mark.filterwarnings("error:treespec decodes without CUDA graphs")
# For each model: its builder, its head, and how far rounding may move its logits.
MODELS = {
    "attention": (lambda: tiny.build("llama"), None, 0),
    "bfloat16": (lambda: tiny.build("qwen3").bfloat16(), None, 0),
    "windows": (lambda: tiny.build("gemma3_text"), None, 0),
    "own attention": (lambda: tiny.build("exaone4", "eager", **tiny.MIXED), None, 1e-3),
    "hybrid": (lambda: families.build("qwen3_5_text"), None, families.ROUNDING),
    "eagle3": (load_target, "eagle3", 0),
    "dflash": (load_target, "dflash", 0),
}
SETTINGS = [
    {},
    {"eos_token_id": [5, 9]},
    {"repetition_penalty": 1.3},
    {"no_repeat_ngram_size": 3},
    {"do_sample": True, "top_k": 3, "seed": 1},
    {"do_sample": True, "temperature": 0.5, "top_p": 0.8, "repetition_penalty": 1.1, "seed": 2},
    {"do_sample": True, "temperature": 0.7, "top_k": 4, "min_p": 0.05},
    {"stop_strings": ["ab", "d"], "tokenizer": tiny.tokenizer()},
]


def drain(engine):
    while engine.busy:
        engine.step()


def answer(engine, ids, **settings):
    request = engine.add(ids, **settings)
    drain(engine)
    return request


class Watcher:
    """A lookup drafter that records the target's logits along each accepted path, by text."""

    def __init__(self):
        self.logits = {}

    def start(self, prompt):
        request = Watcher()
        request.logits, request.text, request.lookup = self.logits, prompt, Merged().start(prompt)
        return request

    def propose(self, nodes):
        return self.lookup.propose(nodes)

    def update(self, tree, accepted, logits):
        self.lookup.update(tree, accepted, logits)
        for row, token in zip(accepted.rows, accepted.tolist(), strict=False):
            self.logits.setdefault(tuple(self.text), []).append(logits[row].float().clone())
            self.text = [*self.text, token]


def watch_the_head(monkeypatch, found):
    """Records in `found`, by text, the log-probability of the head's best first guess."""
    propose = HeadDrafts.propose

    def noting(drafts, nodes, cost):
        candidates = propose(drafts, nodes, cost)
        for request in drafts.slots.running:
            firsts = candidates.logprobs[request.slot, 1:][
                candidates.parents[request.slot, 1:] == 0
            ]
            found.setdefault((*request.prompt, *request.tokens), []).append(float(firsts.max()))
        return candidates

    monkeypatch.setattr(HeadDrafts, "propose", noting)


def come_and_go(name, seed, monkeypatch, count=10, **options):
    """Adds, aborts and finishes requests at random in three slots, and then decodes each alone."""
    build, head, rounding = MODELS[name]
    model, watcher, rng, guesses = build(), Watcher(), random.Random(seed), {}
    monkeypatch.setattr(_engine, "CPU_CHUNK", 8)
    monkeypatch.setattr(_kv, "SPARE", 8)
    watch_the_head(monkeypatch, guesses)
    drafter = load_drafter(TINY / head, model, lookup=watcher) if head else watcher
    engine, added = Engine(model, max_batch=3, drafter=drafter, nodes=7, **options), []
    while len(added) < count or engine.busy:
        if len(added) < count and rng.random() < 0.5:
            earlier = rng.choice(added) if added and rng.random() < 0.4 else None
            ids = [*earlier[1], *earlier[0].tokens] if earlier else []
            ids += rng.choices(range(1, 12), k=rng.randint(1, 20))
            settings = rng.choice(SETTINGS) | {"max_new_tokens": rng.randint(1, 24)}
            torch.manual_seed(len(added))
            added.append((engine.add(ids, cache_key="all", **settings), ids, settings))
        if added and rng.random() < 0.08:
            engine.abort(rng.choice(added)[0])
        engine.step()

    for at, (request, ids, settings) in enumerate(added):
        torch.manual_seed(at)
        alone = answer(Engine(model, max_batch=1, drafter=drafter, nodes=3), ids, **settings)
        assert request.error is None
        if request.finish_reason == "abort":
            assert request.tokens == alone.tokens[: len(request.tokens)]
        else:
            assert (request.tokens, request.finish_reason) == (alone.tokens, alone.finish_reason)
        if not settings.get("do_sample") and model.dtype == torch.float32:
            prompt = torch.tensor([ids])
            plain = model.generate(prompt, attention_mask=torch.ones_like(prompt), **settings)
            assert plain[0, len(ids) :].tolist() == alone.tokens
    for first, *others in watcher.logits.values():
        for other in others:
            torch.testing.assert_close(other, first, atol=rounding, rtol=0)
    assert sum(len(each) > 1 for each in watcher.logits.values()) > 2 * count
    for first, *others in guesses.values():
        assert others == pytest.approx([first] * len(others), abs=1e-3)
    assert not head or sum(len(each) > 1 for each in guesses.values()) > count


@pytest.mark.parametrize("seed", long_but(range(6), 0))
@pytest.mark.parametrize("name", MODELS)
def test_each_gets_the_logits_that_it_gets_alone(name, seed, monkeypatch):
    come_and_go(name, seed, monkeypatch)


@pytest.mark.parametrize(
    "name", long_but([each for each in MODELS if each != "bfloat16"], "windows")
)
def test_the_same_in_graphs(name, monkeypatch):
    """Graphs use torch's operations, whose rounding depends on the shape of the pass."""
    cuda = replay.install(monkeypatch)
    monkeypatch.setitem(MODELS, name, (*MODELS[name][:2], max(MODELS[name][2], 1e-4)))
    come_and_go(name, 1, monkeypatch, cuda_graph=True)
    assert cuda.replays > cuda.captures > 0


@pytest.mark.parametrize(
    ("name", "function", "right", "wrong"),
    [
        (
            "attention",
            _kv.LayerGroup.load,
            "= source[:, :, : len(held)]",
            "+= source[:, :, : len(held)]",
        ),
        (
            "windows",
            _kv.LayerGroup.load,
            "self.origins[indices] = held.start",
            "self.origins[indices] |= held.start",
        ),
        ("hybrid", Loan.take, "[self.indices] = state", "[self.indices] += state"),
        (
            "eagle3",
            HeadCache.load,
            "self.cache.members.items()",
            "self.cache.members.items() if not self.cache.groups[0].capacity else ()",
        ),
    ],
    ids=["keys", "a window's origin", "a recurrent state", "a head's cache"],
)
def test_what_the_last_request_left_in_a_slot_is_caught(name, function, right, wrong, monkeypatch):
    plant(monkeypatch, function, right, wrong)
    with pytest.raises(AssertionError):
        come_and_go(name, 0, monkeypatch)


def test_a_step_returns_those_that_got_tokens_or_ended():
    engine, streamer = Engine(tiny.model("llama"), max_batch=1, nodes=0), Recorder()
    first = engine.add(PROMPT[0], max_new_tokens=3, streamer=streamer)
    second, third = (engine.add(PROMPT, max_new_tokens=2) for _ in range(2))
    assert engine.step() == [first]
    engine.abort(third)
    assert engine.step() == [first, third]
    assert (engine.step(), engine.busy, engine.step()) == ([second], False, [])
    assert [each.finish_reason for each in (first, second, third)] == ["length", "length", "abort"]
    assert streamer.calls == [PROMPT.tolist(), *([token] for token in first.tokens), "end"]
    engine.abort(first)
    assert (first.finish_reason, third.tokens, engine.busy) == ("length", [], False)


def test_others_keep_streaming_while_a_long_prompt_is_read(monkeypatch):
    monkeypatch.setattr(_engine, "CPU_CHUNK", 10)
    engine = Engine(tiny.model("llama"), nodes=0)
    short, long = engine.add([3, 4], max_new_tokens=30), engine.add([5] * 95, max_new_tokens=2)
    assert [engine.step() for _ in range(10)] == [[short]] * 9 + [[short, long]]


class Failing:
    """A processor, a criterion and a streamer, each of which fails at its fourth call."""

    def __init__(self):
        self.calls, self.ended = iter(range(3)), False

    def __call__(self, input_ids, scores):
        self.put(None)
        return input_ids[:, 0] < 0 if scores is None else scores

    def put(self, _):
        if next(self.calls, None) is None:
            raise KeyError("on purpose")

    def end(self):
        self.ended = True


@pytest.mark.parametrize("part", ["logits_processor", "stopping_criteria", "streamer"])
def test_an_error_ends_its_own_request_alone(part):
    model, failing = tiny.model("llama"), Failing()
    engine, own = Engine(model), failing if part == "streamer" else [failing]
    good, bad = (engine.add(PROMPT, max_new_tokens=20, **each) for each in ({}, {part: own}))
    drain(engine)
    assert (bad.finish_reason, type(bad.error)) == ("error", KeyError)
    assert failing.ended == (part == "streamer")
    assert good.tokens == model.generate(PROMPT, max_new_tokens=20)[0, 9:].tolist()
    assert answer(engine, PROMPT, max_new_tokens=20).tokens == good.tokens


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("seed", [None, 3])
def test_a_nan_ends_its_own_request_alone(seed, graphs, monkeypatch):
    replay.install(monkeypatch)
    model = tiny.build("llama")
    options = {"do_sample": True, "top_k": 1, "seed": seed, "max_new_tokens": 12}
    prompts = [2, 2], PROMPT[0].tolist()
    texts = [answer(Engine(model), each, **options).tokens for each in prompts]
    poison = next(each for each in texts[1] if each not in {*texts[0], *prompts[0], *prompts[1]})
    model.get_input_embeddings().weight.data[poison] = torch.nan
    engine = Engine(model, cuda_graph=graphs, nodes=4)
    good, bad = (engine.add(each, **options) for each in prompts)
    drain(engine)
    assert (good.tokens, bad.tokens) == (texts[0], texts[1][: 1 + texts[1].index(poison)])
    assert "NaN" in str(bad.error)


def test_after_a_failed_pass_the_waiting_requests_still_run(monkeypatch):
    engine = Engine(tiny.model("llama"), max_batch=1, nodes=0)
    first, second = (engine.add(PROMPT, max_new_tokens=9) for _ in range(2))
    engine.step()
    with monkeypatch.context() as patch:
        patch.setattr(_kv.LayerGroup, "layout", lambda *_: 1 / 0)
        assert engine.step() == [first]
    drain(engine)
    assert (type(first.error), len(second.tokens)) == (ZeroDivisionError, 9)


@pytest.mark.parametrize(
    ("ids", "settings", "error", "cause"),
    [
        ([], {}, ValueError, "1 to 29 tokens"),
        ([1] * 30, {}, ValueError, "max_length"),
        ([[1], [2]], {}, ValueError, "one sequence"),
        ("text", {}, TypeError, "integers"),
        ([1, 24], {}, ValueError, r"0\.\.23, got 24"),
        ([1], {"num_beams": 2}, ValueError, "beam search"),
        ([1], {"do_sample": True, "num_return_sequences": 2}, ValueError, "one text"),
        ([1], {"do_sample": True, "temperature": -1.0}, ValueError, "temperature"),
        ([1], {"output_scores": True}, ValueError, "no scores or logits"),
        ([1], {"nodes": 3}, TypeError, "give it to Engine"),
        ([1], {"cache_key": torch.ones(2)}, TypeError, "cache_key"),
        ([1], {"position_ids": [[2047]]}, ValueError, "room for an answer"),
        ([1], {"attention_mask": [1, 1]}, ValueError, "each of 1 ids, got 2"),
        ([1], {"max_tokens": 3}, ValueError, "max_tokens"),
    ],
)
def test_a_bad_request_is_refused_when_it_is_added(ids, settings, error, cause):
    engine = Engine(tiny.model("llama"), max_length=30)
    with pytest.raises(error, match=cause):
        engine.add(ids, max_new_tokens=2, **settings)
    assert not engine.busy


def test_a_text_ends_at_the_models_last_position():
    engine = Engine(tiny.model("gpt2"), max_batch=3)
    long, short = engine.add([3] * 50, max_new_tokens=99), engine.add([4], max_new_tokens=40)
    drain(engine)
    assert (len(long.tokens), long.finish_reason, len(short.tokens)) == (14, "length", 40)


@pytest.mark.filterwarnings("ignore:treespec decodes")
@pytest.mark.parametrize("kind", ["bloom", "t5", "rwkv"])
def test_a_model_without_trees_takes_its_requests_in_turn(kind):
    model = families.build(kind)
    engine, prompts = Engine(model), [[5, 6, 7, 5, 6], [9, 8], [4] * 7]
    requests = [engine.add(each, max_new_tokens=12, cache_key=1) for each in prompts]
    engine.step()
    engine.abort(requests[0])
    drain(engine)
    expected = [model.generate(torch.tensor([p]), max_new_tokens=12)[0, -12:] for p in prompts]
    assert [each.tokens for each in requests] == [
        expected[0][:1].tolist(),
        *(e.tolist() for e in expected[1:]),
    ]


def test_a_draft_model_and_a_batch_drafter():
    model, stats = tiny.model("llama"), Stats()
    engine = Engine(model, max_batch=2, assistant_model=model, nodes=7, stats=stats)
    prompts = [PROMPT, PROMPT[:, :3], PROMPT[:, 4:]]
    requests = [engine.add(p, max_new_tokens=12 + 5 * at) for at, p in enumerate(prompts)]
    drain(engine)
    texts = [
        model.generate(p, max_new_tokens=12 + 5 * at)[:, p.shape[1] :]
        for at, p in enumerate(prompts)
    ]
    assert [each.tokens for each in requests] == [each[0].tolist() for each in texts]
    assert stats.drafted > 0.6 * stats.tokens
    engine = Engine(model, drafter=BatchOracle(model, texts[0]), nodes=6)
    assert answer(engine, PROMPT, max_new_tokens=12).tokens == texts[0][0].tolist()


def test_threads_add_while_one_steps():
    model = tiny.model("llama")
    engine = Engine(model, max_batch=3)
    with ThreadPoolExecutor(3) as pool:
        adding = [pool.submit(engine.add, [at, 3], max_new_tokens=10) for at in range(1, 13)]
        while engine.busy or not all(each.done() for each in adding):
            engine.step()
    drain(engine)
    expected = model.generate(torch.tensor([[at, 3] for at in range(1, 13)]), max_new_tokens=10)
    assert [each.result().tokens for each in adding] == expected[:, 2:].tolist()


def test_generate_batch_runs_on_the_engine():
    model, stats, prompts = tiny.build("llama"), Stats(), [[3, 5, 7, 3, 5], [4], [8, 8, 2]]
    expected = [
        generate(model, torch.tensor([p]), max_new_tokens=9)[0, -9:].tolist() for p in prompts
    ]
    config = hf.GenerationConfig(max_new_tokens=9)
    outputs = enable(model, stats=stats).generate_batch(prompts, config, record_timestamps=True)
    assert list(outputs) == ["req_0", "req_1", "req_2"]
    assert [each.generated_tokens for each in outputs.values()] == expected
    assert all(each.is_finished() and len(each.timestamps) == 9 for each in outputs.values())
    assert (outputs["req_1"].prompt_ids, stats.tokens) == ([4], 27)
    disable(model)
    assert "generate_batch" not in vars(model)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"logits_processor": [lambda ids, scores: None]}, "error"),
        ({"logits_processor": [lambda ids, scores: scores[0]]}, "error"),
        ({"logits_processor": [lambda ids, scores: scores.repeat(1, 2)]}, "error"),
        ({"logits_processor": [lambda ids, scores: scores.long()]}, "length"),
        ({"do_sample": True, "top_p": 1e-50, "seed": 1}, "length"),
        ({"position_ids": torch.arange(50, 59)[None]}, "length"),
        ({"attention_mask": [1] * 9}, "length"),
        ({"attention_mask": None}, "length"),
    ],
)
def test_odd_settings_do_not_reach_the_other_requests(settings, reason):
    model = tiny.model("gpt2")
    engine = Engine(model)
    good, odd = (engine.add(PROMPT, max_new_tokens=12, **each) for each in ({}, settings))
    drain(engine)
    assert good.tokens == model.generate(PROMPT, max_new_tokens=12)[0, 9:].tolist()
    assert odd.finish_reason == reason


def test_requests_on_two_sides_of_long_ropes_switch_share_no_pass():
    model, prompts = with_switch("long"), [[3, 5, 7, 3, 5], [3, 5, 7, 3, 5] * 8]
    engine = Engine(model)
    requests = [engine.add(each, max_new_tokens=20) for each in prompts]
    drain(engine)
    for prompt, request in zip(prompts, requests, strict=True):
        expected = model.generate(torch.tensor([prompt]), max_new_tokens=20)
        assert request.tokens == expected[0, len(prompt) :].tolist()


def test_only_some_steps_are_in_inference_mode(monkeypatch):
    monkeypatch.setattr(_engine, "CPU_CHUNK", 4)
    model = families.model("qwen3_5_text")
    engine = Engine(model)
    request = engine.add(PROMPT, max_new_tokens=5)
    with torch.inference_mode():
        engine.step()
    drain(engine)
    assert request.tokens == model.generate(PROMPT, max_new_tokens=5)[0, 9:].tolist()


def test_generate_batch_reads_its_config_as_transformers_own_does():
    model = tiny.build("llama", max_position_embeddings=40)
    expected = model.generate(PROMPT, max_length=40)[0, 9:].tolist()
    model.generation_config.update(do_sample=True, repetition_penalty=2.0, eos_token_id=expected[3])
    prompts, config = [PROMPT[0].tolist(), [3] * 50], hf.GenerationConfig(do_sample=False)
    with pytest.warns(RuntimeWarning, match="req_1 failed"):
        good, long = enable(model).generate_batch(prompts, config).values()
    assert (good.generated_tokens, "max_length" in long.error) == (expected, True)
    assert model.generate_batch(prompts, max_new_tokens=0)["req_0"].generated_tokens == []


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["attention", "windows", "hybrid", "eagle3", "dflash"])
def test_requests_join_and_leave_on_a_gpu(name):
    build, head, _ = MODELS[name]
    model = build().cuda()
    engine = Engine(model, max_batch=3, drafter=head and TINY / head)
    prompts = [PROMPT[:, at:].cuda() for at in range(8)]
    requests = [engine.add(each, max_new_tokens=9 + each.numel()) for each in prompts]
    drain(engine)
    for prompt, request in zip(prompts, requests, strict=True):
        expected = model.generate(prompt, max_new_tokens=9 + prompt.numel())
        assert request.tokens == expected[0, prompt.numel() :].tolist()
