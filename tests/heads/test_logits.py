"""Compares heads' logits with their authors' code, as a wrong head still gives the right text.

The comparisons cover depths 1 to 4, branches other than the first, the state after each commit,
and a padded batch.
"""

import itertools

import pytest
import torch
import transformers as hf

from tests import plain
from tests.heads import oracles, recorded
from tests.hf import replay
from tests.hf.comparing import hedging
from tests.hf.planting import plant
from tests.hf.tiny import BATCH
from tests.selection import long_but
from treespec import Topology, Tree
from treespec.core._topology import in_choice_order
from treespec.heads import _drafting
from treespec.heads._drafting import HeadDrafts
from treespec.heads._growth import Shaped
from treespec.hf import Stats, generate, load_drafter
from treespec.targets._transformers import CACHE

# Depths 1 to 4, mostly off the first branch.
PATHS = [[0], [1], [2], [0, 1], [2, 0], [2, 1], [2, 1, 0], [0, 1, 1], [2, 1, 0, 1]]
SHAPE = in_choice_order(Topology.from_choices(PATHS))
FAMILIES = ["eagle3", "dflash", "dspark, rnn", "mtp, glm", "mtp, deepseek", "gemma4, clustered"]
FAMILIES += ["mtp, qwen", "dflash2", "peagle", "xpress"]
RULES = "eagle3, the last layer", "eagle3, a partial rotation"
READ = "self.last[slots] = self._read(self.context, _Path(states, *given), self.last[slots])"
pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values`")  # in the oracles


class Noting(Shaped):
    def __init__(self):
        super().__init__(SHAPE, torch.device("cpu"))
        self.logprobs = []

    def children(self, level, logprobs):
        self.logprobs.append(logprobs)
        return super().children(level, logprobs)


def draft_shape(drafting, state):
    """Drafts SHAPE. Returns the tree, and the log-probabilities after each row with children."""
    plan, shaped = Noting(), Tree.empty(10, batch=len(state.root), like=state.root)
    drafting.context.past.copy_(drafting._rows_cached(state))
    drafting.head.propose(drafting.last, state, drafting.context, plan, shaped)
    return shaped, torch.cat(plan.logprobs, 1)


def check_draft(case, drafting, state, texts):
    """Drafts the head's own tree, and then SHAPE. `texts` has the requests to check, by index."""
    own = Tree.empty(6, batch=len(state.root), like=state.root)
    stated = drafting.draft(state, own)
    shaped, found = draft_shape(drafting, state)
    for at, text in texts.items():

        def expected(tree, row, at=at, text=text):
            path = plain.path_to(tree.parents[at].tolist(), row)[1:]
            return case.oracle(text, tree.tokens[at, path].tolist()).log_softmax(-1)

        for index, row in enumerate(sorted({*SHAPE.parents.tolist()})):
            logprobs, children = expected(shaped, row), SHAPE.parents == row
            torch.testing.assert_close(found[at, index], logprobs, atol=2e-3, rtol=0)
            children[0] = False
            ranked = case.target_tokens[logprobs.argsort(descending=True)[SHAPE.ranks[children]]]
            assert torch.equal(shaped.tokens[at, children], ranked)
        last = int(own.sizes[at]) - 1
        logprob = expected(own, int(own.parents[at, last]))[
            case.target_tokens == own.tokens[at, last]
        ]
        assert stated[at, last] == pytest.approx(float(logprob), abs=2e-3)


def decode_and_check(
    case, monkeypatch, inputs, cache=None, drafter=None, depths=None, check=check_draft, **options
):
    """Decodes, checks the head before each step, and returns the sequences.

    The lookup drafts the true tokens behind wrong siblings, so that long paths are committed.
    """
    if case.model.config.model_type in ("gemma4_text", "qwen3_5_text"):
        # A sliding window or a convolution would count masked tokens inside a prompt, which the
        # oracle's text lacks. So keep only the left padding.
        inputs = inputs | {"attention_mask": inputs["attention_mask"].cummax(1).values}
    length, options = inputs["input_ids"].shape[1], options | inputs | {"max_new_tokens": 14}
    expected = case.model.generate(**{k: v for k, v in options.items() if k != "cuda_graph"})
    mask = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"]))
    real = torch.nn.functional.pad(mask, (0, 14), value=1) == 1
    drafter = drafter or load_drafter(case.name, case.model)
    drafter._lookup, stats, checked = hedging(expected[:, length:]), Stats(), []
    drafter._lookup.depths = iter(depths) if depths else drafter._lookup.depths
    drafter._head.trial.is_running, prepare = False, HeadDrafts.prepare

    def prepare_and_check(drafting, nodes, cost):
        variant, state = prepare(drafting, nodes, cost), drafting.slots.upload()
        ends = {at: int(state.past[at]) + 1 for at in state.remaining.nonzero()[:, 0].tolist()}
        texts = {at: expected[at, :end][real[at, :end]].tolist() for at, end in ends.items()}
        check(case, drafting, state, texts)
        checked.append(len(texts))
        return variant

    with monkeypatch.context() as patch:
        patch.setattr(HeadDrafts, "prepare", prepare_and_check)
        found = generate(
            case.model, **options, drafter=drafter, nodes=63, stats=stats, **{CACHE: cache}
        )
    assert torch.equal(found, expected)
    assert len(checked) >= (2 if depths else 3)
    assert stats.drafted >= 6 * len(found)
    return found


@pytest.mark.parametrize("name", long_but(oracles.CASES, *FAMILIES, *RULES))
def test_in_a_padded_batch_after_each_commit(cases, name, monkeypatch):
    decode_and_check(cases(name), monkeypatch, BATCH)


@pytest.mark.parametrize("name", recorded.HEADS)
def test_against_what_the_authors_code_drafted(name, monkeypatch, tmp_path):
    tokens, logprobs = recorded.drafts(name)
    monkeypatch.setattr("tests.hf.tiny.VOCABULARY", 64)

    def check(_, drafting, state, texts):
        best, indices = draft_shape(drafting, state)[1].topk(recorded.RANKS)
        for at in texts:
            own = at, int(state.past[at]) - BATCH["input_ids"].shape[1]
            torch.testing.assert_close(best[at], logprobs[own], atol=2e-3, rtol=0)
            assert drafting.head.in_target(indices[at]).tolist() == tokens[own].tolist()

    case = oracles.Case(oracles.load_target(), recorded.save(name, tmp_path), None)
    decode_and_check(case, monkeypatch, BATCH, check=check)


@pytest.mark.parametrize("name", long_but(FAMILIES, "eagle3", "dflash", "xpress"))
def test_after_steps_in_which_the_head_rested(cases, name, monkeypatch):
    """The accepted paths differ in length, so the head must compact the rows that it queued."""
    turns, propose = itertools.count(), HeadDrafts.propose
    # The head skips the first step, so the prompts are still unread when it first drafts.
    monkeypatch.setattr(
        HeadDrafts, "propose", lambda *given: propose(*given) if next(turns) % 3 == 1 else None
    )
    decode_and_check(cases(name), monkeypatch, BATCH, depths=(2, 1, 3))


@pytest.mark.parametrize("name", ["eagle3", "dflash, a window", "mtp, deepseek"])
def test_a_prompt_in_chunks_and_a_cache_that_grows(cases, name, monkeypatch):
    monkeypatch.setattr(_drafting, "PROMPT_ROWS", 3)
    monkeypatch.setattr("treespec.targets._kv.SPARE", 0)
    decode_and_check(cases(name), monkeypatch, BATCH, prefill_chunk_size=2)


@pytest.mark.filterwarnings("error:treespec decodes without CUDA graphs")
@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.long
def test_after_commits_that_were_replayed(cases, name, monkeypatch):
    replay.install(monkeypatch)
    decode_and_check(cases(name), monkeypatch, BATCH, cuda_graph=True)


@pytest.mark.parametrize("cut", long_but([0, 5], 5))
@pytest.mark.parametrize("name", ["eagle3", "dflash", "mtp, deepseek"])
def test_with_a_cache_from_an_earlier_turn(cases, name, cut, monkeypatch):
    case, cache = cases(name), hf.DynamicCache()
    drafter = load_drafter(case.name, case.model)
    text = decode_and_check(case, monkeypatch, BATCH, cache, drafter)
    cache.crop(-cut) if cut else None
    text = torch.cat([text, text[:, 4:7]], 1)
    mask = torch.nn.functional.pad(BATCH["attention_mask"], (0, 17), value=1)
    decode_and_check(case, monkeypatch, {"input_ids": text, "attention_mask": mask}, cache, drafter)


@pytest.mark.parametrize(
    ("function", "right", "wrong"),
    [
        (HeadDrafts._queue_step, "+ accepted.rows", "+ (accepted.rows - 1).clip(0)"),
        (HeadDrafts._queue_step, "slots.position - counts", "slots.position - counts + 1"),
        # Restore the second row of the first request's path to the stale keys that a draft left
        # there.
        (
            HeadDrafts._catch_up,
            READ,
            "keys, at = self.context.cache.groups[0].layers[0].keys, self.context.past[0] + 1; "
            f"stale = keys[0, :, at].clone(); {READ}; keys[0, :, at] = stale",
        ),
    ],
    ids=["a shifted feature", "a shifted position", "a stale cache row"],
)
@pytest.mark.parametrize("name", ["eagle3", "dflash", "mtp, glm"])
def test_a_planted_bug_is_caught(cases, name, function, right, wrong, monkeypatch):
    plant(monkeypatch, function, right, wrong)
    with pytest.raises(AssertionError, match="Tensor-likes are not close"):
        decode_and_check(cases(name), monkeypatch, BATCH)
