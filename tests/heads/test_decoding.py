"""Decoding with heads. `tiny/` has a random Llama and two heads that `speculators` trained on it.

Each head's JSON records what `speculators` drafts along the target's greedy text: the rank of each
true token, the head's top 3 tokens, and the passes that each of two fixed shapes must then take.
"""

import copy
import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
import transformers as hf
from torch.profiler import ProfilerActivity, profile

from tests.decode.test_graphs import graphs  # noqa: F401
from tests.heads.oracles import TINY, load_target
from tests.heads.test_logits import FAMILIES
from tests.hf import tiny
from tests.hf.comparing import INPUTS, OPTIONS, compare
from tests.hf.tiny import BATCH
from tests.selection import long_but
from treespec import Topology, TreeShape
from treespec.decode import _stats
from treespec.decode._runner import Runner
from treespec.drafters import Merged
from treespec.heads._drafting import HeadDrafts
from treespec.heads._memory import Memory, recall, remember
from treespec.hf import Stats, generate, load_drafter
from treespec.speculation import _planner
from treespec.targets._transformers import CACHE

trained = pytest.mark.parametrize("head", ["eagle3", "dflash"])
pytestmark = pytest.mark.filterwarnings("error:treespec decodes without CUDA graphs")


target = cache(load_target)


def expectations(head):
    return json.loads((TINY / f"{head}.json").read_text())


def passes(head, drafter, model=None, cases=None, **options):
    """Decodes each of the head's cases, checks the text, and returns the passes that each took."""
    model, counts = model or target(), []
    for case in expectations(head)["cases"][:cases]:
        stats, ids = Stats(), torch.tensor([case["ids"]], device=model.device)
        text = generate(model, ids, max_new_tokens=64, drafter=drafter, stats=stats, **options)
        assert text[0].tolist() == case["ids"] + case["new"]
        counts.append(stats.passes)
    return counts


def predicted(head, shape):
    return [case["passes"][shape] for case in expectations(head)["cases"]]


def fixed(head, shape):
    return Topology.from_choices(expectations(head)["shapes"][shape])


@trained
@pytest.mark.parametrize("shape", long_but(["chain", "tree15"], "tree15"))
def test_a_fixed_tree_takes_the_passes_that_the_ranks_predict(head, shape):
    assert passes(head, str(TINY / head), shape=fixed(head, shape)) == predicted(head, shape)


@trained
@pytest.mark.long
def test_the_same_in_graphs(head, graphs):  # noqa: F811
    model, options = load_target().to(graphs.device), {"shape": fixed(head, "tree15")}
    assert passes(head, TINY / head, model, cuda_graph=True, **options) == predicted(head, "tree15")
    assert graphs.captures == 2 < graphs.replays / 10


@trained
@pytest.mark.long
def test_scores_beat_a_fixed_tree_and_lookup_adds_to_them(head):
    alone = sum(passes(head, load_drafter(TINY / head, target(), lookup=False), nodes=15))
    assert alone <= sum(predicted(head, "tree15"))
    assert sum(passes(head, TINY / head, nodes=15)) <= min(alone, sum(passes(head, None, nodes=15)))


@trained
def test_a_padded_batch_takes_the_passes_of_its_slowest_request(head):
    cases, stats = expectations(head)["cases"], Stats()
    length = max(len(case["ids"]) for case in cases)
    ids = torch.tensor([[-1] * (length - len(case["ids"])) + case["ids"] for case in cases])
    own = {"drafter": TINY / head, "shape": fixed(head, "tree15"), "stats": stats}
    text = generate(target(), ids.clamp(min=0), attention_mask=ids >= 0, max_new_tokens=64, **own)
    assert text[:, length:].tolist() == [case["new"] for case in cases]
    assert stats.passes == max(predicted(head, "tree15"))


@trained
@pytest.mark.parametrize("options", sorted({*OPTIONS} - {"stop strings"}))
@pytest.mark.long
def test_every_option(head, options):
    """Stop strings are left out, as the tiny tokenizer does not have this target's vocabulary.

    The width is fixed, since on a busy machine the head may not pay, and would then rest.
    """
    compare(target(), BATCH, OPTIONS[options], make=lambda _: TINY / head, nodes=15)


@trained
def test_sampling(head):
    options = {"do_sample": True, "temperature": 0.3, "top_k": 4}
    stats, _ = compare(
        target(), INPUTS["single"], options.copy, make=lambda _: TINY / head, nodes=15
    )
    assert stats.drafted > 5
    options |= {**BATCH, "seed": 3, "max_new_tokens": 30}
    expected = generate(target(), **options, nodes=0)
    assert torch.equal(generate(target(), **options, drafter=TINY / head), expected)


@pytest.mark.parametrize("name", long_but(FAMILIES, "dflash", "dflash2"))
@pytest.mark.parametrize(
    "own", [{"nodes": 9}, {"shape": TreeShape([2, 2, 1])}], ids=["beam", "shape"]
)
def test_the_drafting_is_a_graph_too(cases, name, own, graphs):  # noqa: F811
    model = copy.deepcopy(cases(name).model).to(graphs.device)
    drafter = load_drafter(cases(name).name, model, lookup=False)
    stats, _ = compare(model, BATCH, make=lambda _: drafter, cuda_graph=True, **own)
    assert graphs.replays == 2 * (stats.passes - 1)


@pytest.mark.parametrize("name", ["gemma4", "dflash, transformers"])
def test_transformers_assistants(cases, name):
    model, folder = cases(name)[:2]
    kind = hf.Gemma4AssistantForCausalLM if name == "gemma4" else hf.MuseGlimmerAssistantModel
    shape = Topology.from_choices([[rank] for rank in range(8)] + [[0, 0], [1, 0]])
    by_name, _ = compare(model, BATCH, make=lambda _: folder, shape=shape)
    given, _ = compare(model, BATCH, assistant_model=kind.from_pretrained(folder), shape=shape)
    assert given.drafted == by_name.drafted > 0


class Wrapper:
    def __init__(self, inner):
        self.layers, self.prefill = inner.layers, inner.prefill
        self.propose, self.commit = inner.propose, inner.commit


@trained
def test_a_loaded_head_is_a_batch_drafter(head):
    wrapped = Wrapper(load_drafter(TINY / head, target()))
    assert sum(passes(head, wrapped, nodes=15)) <= sum(predicted(head, "tree15"))


@trained
@pytest.mark.long
def test_threads_share_a_head(head):
    model = load_target()
    drafter, shape = load_drafter(TINY / head, model), fixed(head, "chain")
    with ThreadPoolExecutor(2) as pool:
        counts = list(pool.map(lambda _: passes(head, drafter, model, shape=shape), range(2)))
    assert counts == [predicted(head, "chain")] * 2


@trained
def test_a_cache_that_the_head_never_saw(head):
    cache, ids = hf.DynamicCache(), tiny.PROMPT
    expected = target().generate(ids, max_new_tokens=40)
    text = target().generate(ids, max_new_tokens=10, **{CACHE: cache})
    stats = Stats()
    options = {"drafter": TINY / head, "nodes": 15, "stats": stats}
    assert torch.equal(
        generate(target(), text, max_new_tokens=30, **{CACHE: cache}, **options), expected
    )
    assert stats.drafted > 5


@trained
@pytest.mark.long
def test_at_10_000_tokens_a_step_reads_only_its_own_features(head, monkeypatch):
    drafter, rows, allocated = load_drafter(TINY / head, target(), lookup=False), [], []
    drafter._head.fc.register_forward_hook(lambda *call: rows.append(call[2].shape[1]))

    def profiled(function):
        def run(drafting, *arguments, **options):
            with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
                result = function(drafting, *arguments, **options)
            size = sum(
                each.nbytes
                for group in drafting.context.cache.groups
                for layer in group.layers
                for each in layer[:2]
            )
            allocated.append(sum(max(0, e.self_cpu_memory_usage) for e in profiler.events()) / size)
            return result

        return run

    for name in ("reserve", "propose", "commit"):
        monkeypatch.setattr(HeadDrafts, name, profiled(getattr(HeadDrafts, name)))
    steps, learn = [], HeadDrafts.learn
    monkeypatch.setattr(HeadDrafts, "learn", lambda *a: steps.append(a[1].counts[0]) or learn(*a))
    prompt = torch.randint(1, 64, (1, 10_000), generator=torch.manual_seed(0))
    generate(target(), prompt, max_new_tokens=10, drafter=drafter, shape=TreeShape([2, 2, 1]))
    # The head never drafts after the last step, so it does not read that step's rows.
    assert (sum(steps), sum(rows)) == (9, 10_000 + 9 - steps[-1])
    assert 0 < max(allocated) < 0.25


@pytest.mark.parametrize("first_turn", [1, 9])
@pytest.mark.parametrize("only_new", [False, True])
def test_a_copied_cache_gives_the_drafts_of_one_long_call(first_turn, only_new):
    options = {"drafter": TINY / "eagle3", "shape": fixed("eagle3", "tree15")}
    rows, cache, prefill = [], hf.DynamicCache(), HeadDrafts.add

    def noting(drafting, *arguments):
        prefill(drafting, *arguments)
        rows.append(int(drafting.memory(slice(1)).past[0]))

    text = generate(target(), tiny.PROMPT, max_new_tokens=first_turn, **{CACHE: cache}, **options)
    assert b"treespec." not in pickle.dumps(cache)
    with patch.object(HeadDrafts, "add", noting):
        for turn in range(2):
            cache, text = copy.deepcopy(cache), torch.cat([text, text[:, :7]], 1)
            skipped = cache.get_seq_length() * (only_new and turn == 0)
            inputs = {"attention_mask": torch.ones_like(text), CACHE: cache}
            # In versions of transformers with the older keyword, a chunked prefill ignores the
            # cache.
            if CACHE == "cache":
                inputs["prefill_chunk_size"] = 3
            new = generate(target(), text[:, skipped:], max_new_tokens=5, **inputs, **options)
            assert rows[-1] == text.shape[1]
            assert torch.equal(new, target().generate(text, max_new_tokens=5)[:, skipped:])
            text = torch.cat([text[:, :skipped], new], 1)


def test_a_remembered_row_goes_if_the_token_after_it_has_changed():
    """The head's cache row for a token also depends on the next token."""
    cache, head, text = hf.DynamicCache(), torch.nn.Module(), torch.arange(10)[None]
    remember(cache, head, Memory([], np.array([9]), np.array([9])), text, 0)
    assert recall(cache, head, text, 0).past.tolist() == [9]
    assert recall(cache, head, text.where(text != 6, 0), 0).past.tolist() == [5]


@trained
def test_int32_tokens_autocast_and_a_copied_head(head):
    model, drafter = copy.deepcopy((model := load_target(), load_drafter(TINY / head, model)))
    expected, stats = model.generate(tiny.PROMPT, max_new_tokens=20), Stats()
    options = {"max_new_tokens": 20, "drafter": drafter, "nodes": 15}
    assert torch.equal(generate(model, tiny.PROMPT.int(), **options), expected)
    with torch.autocast("cpu", torch.bfloat16):
        generate(model, tiny.PROMPT, **options, stats=stats)
    assert stats.drafted > 3


def test_a_shape_is_drafted_to_its_full_depth():
    stats, chain = Stats(), TreeShape([1] * 12, max_nodes=12)
    generate(
        target(), tiny.PROMPT, max_new_tokens=99, drafter=TINY / "eagle3", shape=chain, stats=stats
    )
    assert stats.rows > 11 * (stats.passes - 1)


@pytest.fixture
def timed_head(monkeypatch):
    """Makes up the time: a pass takes 1 and a little for each row, and a head's draft `time`."""
    made, propose, run = (
        SimpleNamespace(now=0.0, time=0.0, drafts=0),
        HeadDrafts.propose,
        Runner.run,
    )

    def drafting(*given):
        made.now, made.drafts = made.now + made.time, made.drafts + 1
        return propose(*given)

    def running(runner, tree, as_tensors, rows, live):
        verified = run(runner, tree, as_tensors, rows, live)
        made.now += 1 + rows / 20
        runner.watch.lap("verify")
        return verified

    monkeypatch.setattr(HeadDrafts, "propose", drafting)
    monkeypatch.setattr(Runner, "run", running)
    for module in _planner, _stats:
        monkeypatch.setattr(module, "perf_counter", lambda: made.now)
    return made


def test_a_head_that_rests_through_a_call_reads_nothing(timed_head):
    model, calls, timed_head.time = load_target(), [], 9
    drafter = load_drafter(TINY / "eagle3", model)
    drafter._head.trial.is_running = False
    drafter._head.fc.register_forward_hook(lambda *_: calls.append(1))
    generate(model, tiny.PROMPT, max_new_tokens=30, drafter=drafter)
    assert calls
    calls.clear()
    generate(model, tiny.PROMPT, max_new_tokens=30, drafter=drafter)
    assert not calls


def test_a_head_rests_while_the_lookup_copies_and_drafts_where_it_pays(timed_head):
    model, kept, shares, timed_head.time = load_target(), Merged(), [], 0.2
    drafter = load_drafter(TINY / "eagle3", model, lookup=kept)
    drafter._head.trial.is_running = False
    prompt = torch.tensor([expectations("eagle3")["cases"][0]["ids"]])  # Its answer starts varied.
    for length in 20, 200, 200:  # By the third call, the lookup knows the whole text.
        timed_head.drafts, stats = 0, Stats()
        generate(model, prompt, drafter=drafter, stats=stats, max_new_tokens=length)
        shares.append(timed_head.drafts / (stats.passes - 1))
    assert shares[0] > 0.6
    assert shares[2] < 0.3
