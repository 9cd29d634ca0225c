"""A head on a made-up engine's KV pool. With a fixed tree, its steps are known in advance."""

import numpy as np
import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaDecoderLayer
from transformers.models.qwen3.modeling_qwen3 import Qwen3DecoderLayer

import treespec as ts
from tests.heads.test_decoding import TINY, expectations, fixed, predicted, target, trained
from treespec.core._topology import in_choice_order
from treespec.heads._checkpoint import Checkpoint
from treespec.heads._eagle3 import Eagle3
from treespec.heads._head import TargetParts
from treespec.heads._loading import build, read_head
from treespec.integrations import _drafting, _pooled_head
from treespec.integrations._drafting import EngineDrafting, Text
from treespec.integrations._pooled_head import PooledHead
from treespec.speculation import _planner

WIDTH, ROOM = 16, 128  # Each request has ROOM places in the pool, in random order.


class Request:
    def __init__(self, case, places):
        self.prompt, self.output, self.places, self.steps = case["ids"], case["new"][:1], places, 0
        self.truth = case["ids"] + case["new"]
        self.states = target()(torch.tensor([self.truth]), output_hidden_states=True).hidden_states

    @property
    def text(self):
        return Text(self.prompt, self.output, self.places[: len(self.prompt + self.output) - 1])


@torch.no_grad()
def steps_of(name, branching=True, leave_at=(), slots=2, is_timed=False):
    """Decodes three requests in two slots, and returns the passes that each took.

    Only the accepted path's hidden states should matter, so the other rows get noise.
    """
    head = PooledHead(build(read_head(Checkpoint(str(TINY / name)), TargetParts.of(target()))))
    drafting = EngineDrafting(WIDTH, branching, 64, slots, head=head, is_timed=is_timed)
    pool = torch.randperm(3 * ROOM)
    head.allocate(len(pool))
    requests = list(map(Request, expectations(name)["cases"], pool.chunk(3)))
    states = {each: torch.cat([each.states[at][0] for at in head.layers], 1) for each in requests}
    for each in requests:
        for chunk in torch.arange(len(each.prompt)).split(3):
            head.store(states[each][chunk], each.places[chunk])
    while running := [each for each in requests if len(each.output) < 64][:2][::-1]:
        drafting.forget(lambda each: each.steps in leave_at)
        fields = np.zeros((2, len(running), WIDTH), np.int64)
        drafting.propose(running, [each.text for each in running], out=fields)
        trees, rows = ts.Tree(*fields), torch.randn(len(running), WIDTH, 64 * len(head.layers))
        assert branching or (trees.depths == np.arange(WIDTH)).all()
        targets, places = np.zeros_like(fields[0]), []
        for at, each in enumerate(running):
            slots = np.minimum(each.text.past + trees.depths[at], len(each.truth) - 2)
            targets[at] = np.take(each.truth, slots + 1)
            is_true = trees.tokens[at] == np.take(each.truth, slots)
            rows[at, is_true] = states[each][slots[is_true]]
            places.append(each.places[each.text.past :][:WIDTH])
        emitted = ts.accept(trees, targets).tolist()
        logits = torch.nn.functional.one_hot(torch.from_numpy(targets).flatten(), 64).float()
        drafting.update(running, emitted, logits, rows.flatten(0, 1), torch.cat(places))
        for each, tokens in zip(running, emitted, strict=True):
            each.output, each.steps = each.output + tokens, each.steps + 1
    return [1 + each.steps for each in requests]


@pytest.fixture
def head_alone(monkeypatch):
    shape, open_head = in_choice_order(fixed("eagle3", "tree15")), PooledHead.open
    monkeypatch.setattr(PooledHead, "open", lambda head, slots, _: open_head(head, slots, shape))
    monkeypatch.setattr(EngineDrafting, "new_lookup", lambda _: None)


@trained
@pytest.mark.parametrize("how", ["stays", "is retracted", "fills its cache"])
@pytest.mark.usefixtures("head_alone")
def test_a_fixed_tree_takes_the_passes_that_the_ranks_predict(head, how, monkeypatch):
    if how == "fills its cache":
        monkeypatch.setattr(PooledHead, "is_full", lambda *_: True)
    found = steps_of(head, leave_at=range(0, 64, 3) if how == "is retracted" else ())
    assert found == predicted(head, "tree15")[:3]


@pytest.mark.usefixtures("head_alone")
def test_the_head_keeps_only_a_texts_last_tokens(monkeypatch):
    monkeypatch.setattr(_pooled_head, "READ_TOKENS", 20)
    monkeypatch.setattr(_pooled_head, "MAX_TOKENS", 30)
    lengths, commit = [], PooledHead.commit
    monkeypatch.setattr(
        PooledHead,
        "commit",
        lambda h, *a: lengths.append(h.drafts.slots.past.max()) or commit(h, *a),
    )
    assert sum(steps_of("eagle3")) < 1.2 * sum(predicted("eagle3", "tree15")[:3])
    assert 25 < max(lengths) <= 30


@trained
@pytest.mark.parametrize(("branching", "shape"), [(True, "tree15"), (False, "chain")])
def test_with_lookup_it_beats_the_heads_fixed_tree(head, branching, shape):
    assert sum(steps_of(head, branching)) < sum(predicted(head, shape)[:3])


@pytest.fixture
def rows_run(monkeypatch):
    """The batch size and the width of each pass through a layer of the head."""
    shapes = []
    for kind in LlamaDecoderLayer, Qwen3DecoderLayer:

        def forward(layer, hidden, *inputs, run=kind.forward, **options):
            if layer not in set(target().modules()):
                shapes.append(hidden.shape[:2])
            return run(layer, hidden, *inputs, **options)

        monkeypatch.setattr(kind, "forward", forward)
    monkeypatch.setattr(Eagle3, "logits", noting(Eagle3.logits, shapes))
    return shapes


def noting(logits, shapes):
    return lambda head, hidden: shapes.append(hidden.shape[:2]) or logits(head, hidden)


@trained
@pytest.mark.usefixtures("head_alone")
def test_the_head_runs_only_the_live_requests(head, rows_run):
    assert steps_of(head, slots=48) == predicted(head, "tree15")[:3]
    assert {batch for batch, _ in rows_run} == {1, 2}


@pytest.mark.parametrize(("level_time", "pays"), [(0.01, True), (2, False)])
def test_the_head_drafts_as_deep_and_as_often_as_pays(rows_run, monkeypatch, level_time, pays):
    untimed, levels, steps = sum(steps_of("eagle3")), len(rows_run), []
    rows_run.clear()
    update = EngineDrafting.update
    monkeypatch.setattr(EngineDrafting, "update", lambda *given: steps.append(1) or update(*given))
    for module in _drafting, _planner:
        monkeypatch.setattr(module, "perf_counter", lambda: len(steps) + level_time * len(rows_run))
    timed = sum(steps_of("eagle3", is_timed=True))
    if pays:
        assert timed < 1.1 * untimed
    else:
        assert len(rows_run) < levels / 8
