"""Drafters that work on a whole batch: a caller's own, and the draft model."""

import pytest
import torch

from tests.hf import tiny
from tests.hf.comparing import INPUTS, OPTIONS, BatchOracle, compare
from tests.hf.tiny import BATCH, PROMPT
from treespec import Topology, TreeShape
from treespec.hf import ModelDrafter, generate


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("family", ["llama", "mistral", "gemma3_text"])
def test_a_batch_drafter_sees_the_targets_hidden_states(family, options):
    model = tiny.model(family)
    stats, oracle = compare(
        model, BATCH, OPTIONS[options], 41, lambda texts: BatchOracle(model, texts), nodes=6
    )
    assert stats.passes == 1 or oracle.error.max() < 1e-3
    assert stats.drafted or stats.passes == 1


class Careless(BatchOracle):
    def propose(self, state, *, out):
        logprobs = super().propose(state, out=out)
        return self.spoil(out, logprobs)


def careless(spoil):
    def make(texts):
        drafter = Careless(tiny.model("llama"), texts)
        drafter.spoil = spoil
        return drafter

    return make


@pytest.mark.parametrize("nodes", [6, None])
@pytest.mark.parametrize(
    "spoil",
    [
        lambda out, logprobs: (out.tokens[:, 0].fill_(1), logprobs)[1],
        lambda out, logprobs: (out.tokens[:, 1::2].fill_(10**6), logprobs)[1],
        lambda out, logprobs: (out.tokens[:, 1::2].fill_(-5), logprobs)[1],
        lambda out, logprobs: logprobs.fill_(torch.nan),
        lambda out, logprobs: logprobs.fill_(-torch.inf),
        lambda out, logprobs: logprobs.fill_(3).half(),
    ],
    ids=["root", "large token", "negative token", "nan", "impossible", "positive"],
)
def test_a_careless_batch_drafter_costs_only_time(spoil, nodes):
    # A tree that is sized by its scores may rightly have no nodes.
    compare(tiny.model("llama"), BATCH, make=careless(spoil), nodes=nodes, drafts=bool(nodes))


@pytest.mark.parametrize("spoil", [lambda *_: None, lambda _, logprobs: logprobs[:, :3]])
def test_propose_must_return_a_score_for_each_row(spoil):
    with pytest.raises(ValueError, match=r"propose must return a tensor of shape \(3, 64\)"):
        compare(tiny.model("llama"), BATCH, make=careless(spoil), nodes=6)


@pytest.mark.parametrize(
    ("layers", "error"),
    [(None, TypeError), (1, TypeError), ((3,), ValueError), ((-4,), ValueError)],
)
def test_a_batch_drafters_layers_must_exist(layers, error):
    drafter = BatchOracle(tiny.model("llama"), PROMPT)
    drafter.layers = layers
    with pytest.raises(error, match="BatchDrafter's layers"):
        generate(tiny.model("llama"), PROMPT, max_new_tokens=5, drafter=drafter)


def test_a_draft_model_takes_one_pass_a_depth_for_the_whole_batch():
    model, draft, passes = tiny.model("llama"), tiny.build("llama"), []
    draft.register_forward_pre_hook(lambda *_: passes.append(1))
    stats, _ = compare(model, BATCH, dict, 41, assistant_model=draft, shape=TreeShape([2, 2, 1]))
    assert (stats.passes, len(passes)) == (1 + 10, 1 + 10 * 3)


@pytest.mark.parametrize(
    "shape", [None, TreeShape([1, 1, 1]), Topology.from_choices([[0], [1], [1, 0], [0, 2], [0, 0]])]
)
@pytest.mark.parametrize("inputs", INPUTS)
def test_a_draft_model(shape, inputs):
    model, fixed = tiny.model("qwen3"), {"shape": shape} if shape else {"nodes": 7}
    stats, _ = compare(model, INPUTS[inputs], new_tokens=61, assistant_model=model, **fixed)
    depth = 4 if shape is None else 3 if isinstance(shape, TreeShape) else 2
    assert stats.passes == 1 + 60 // (1 + depth)
    other = tiny.model("gpt2", vocab_size=20, n_positions=30)
    compare(model, INPUTS[inputs], assistant_model=other, **fixed)


def test_a_draft_models_branches_see_only_their_ancestors():
    model = tiny.model("llama")
    topology = Topology.from_choices([[0], [1], [0, 0], [1, 0], [1, 1], [0, 0, 0], [1, 1, 2]])
    draft = ModelDrafter(model, topology).start(PROMPT[0].tolist()).propose(7)
    texts = [PROMPT[0].tolist()]
    for token, parent, rank in list(zip(draft.tokens, draft.parents, topology.ranks, strict=True))[
        1:
    ]:
        assert model(torch.tensor([texts[parent]])).logits[0, -1].topk(3).indices[rank] == token
        texts.append([*texts[parent], token])


def test_a_draft_model_that_counts_slots_stops_in_time():
    settings = {"attention_types": [[["global"], 2]], "num_layers": 2}
    draft = tiny.build("gpt_neo", max_position_embeddings=32, **settings)
    shape = Topology.from_choices([[0], [1], [2], [0, 0], [1, 0], [2, 0]])
    compare(tiny.model("llama"), INPUTS["single"], assistant_model=draft, shape=shape)
