"""A prediction changes only the number of passes. With a grammar, the text is that of plain
decoding under the same grammar.
"""

import copy

import pytest
import torch
import transformers as hf

from tests.engine.test_engine import answer, drain
from tests.heads.test_decoding import TINY, load_target
from tests.hf import families, replay, tiny
from tests.hf.planting import plant
from tests.hf.tiny import BATCH, PROMPT
from treespec.decode._acceptance import EveryRow
from treespec.decode._runner import Runner
from treespec.drafters import Draft
from treespec.hf import Engine, Stats, enable, generate

pytest.importorskip("llguidance")  # `make test-gpu` does without it.
import llguidance.hf

END = 23
PATTERN = r"(abcde[f-m]{1,3}nop(q|rs)){5}"


class Silent:
    def start(self, prompt):
        return self

    def propose(self, nodes):
        return Draft([0], [0])

    def update(self, *_):
        pass


class Letters:
    """The tiny models' vocabulary, in the form of tokenizer that llguidance takes."""

    eos_token_id, bos_token_id, special_token_ids = END, None, (END,)
    tokens = (*(bytes([97 + at]) for at in range(END)), b"<end>")

    def __call__(self, text):
        return [each - 97 for each in text]


def matcher(pattern=PATTERN):
    tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(Letters()))
    grammar = llguidance.LLMatcher.grammar_from_regex(pattern)
    return llguidance.LLMatcher(tokenizer, grammar, log_level=0)


class Constraint(hf.LogitsProcessor):
    def __init__(self, *patterns):
        self.matchers, self.has_begun = [each and matcher(each) for each in patterns], False

    def __call__(self, input_ids, scores):
        for row, own in enumerate(self.matchers):
            if own:
                assert (
                    not self.has_begun
                    or own.is_stopped()
                    or own.consume_token(input_ids[row, -1].item())
                )
                allowed = torch.tensor([*own.compute_logit_bias()]) > 0
                scores[row, ~allowed[: scores.shape[1]]] = -torch.inf
        self.has_begun = True
        return scores


def edited(tokens):
    """Returns the tokens with one change, one insertion and one deletion."""
    other = (tokens[20] + 1) % tiny.VOCABULARY
    return [*tokens[:20], other, *tokens[21:50], 1, 2, 3, *tokens[50:80], *tokens[85:]]


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_a_prediction_is_found_again_after_each_edit(family):
    model, options = tiny.model(family), {"max_new_tokens": 120, "do_sample": True, "seed": 1}
    options |= {"drafter": Silent(), "nodes": 31, "temperature": 3.0}
    expected, passes = generate(model, PROMPT, **options), []
    new = expected[0, PROMPT.shape[1] :].tolist()
    for prediction in new, edited(new), torch.tensor([edited(new)]), [5] * 40, [], [2**20]:
        stats = Stats()
        assert generate(model, PROMPT, **options, prediction=prediction, stats=stats).equal(
            expected
        )
        passes.append(stats.passes)
    assert passes[0] <= 6 < passes[1] == passes[2] <= 22
    assert passes[4:] == [120, 120]


def test_each_request_of_a_batch_has_its_own_prediction():
    model, stats = tiny.model("llama"), Stats()
    expected = model.generate(**BATCH, max_new_tokens=30)
    options = {"max_new_tokens": 30, "drafter": Silent(), "nodes": 15, "stats": stats}
    new = expected[:, -30:]
    assert generate(model, **BATCH, **options, prediction=new).equal(expected)
    assert stats.passes == 3
    some = [new[0], None, new[2].tolist()]
    assert generate(model, **BATCH, **options, prediction=some).equal(expected)
    assert stats.passes == 33


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"repetition_penalty": 1.4},
        {"no_repeat_ngram_size": 30},
        {"do_sample": True, "top_k": 3},
    ],
    ids=str,
)
def test_a_grammar_gives_plain_decodings_text_in_fewer_passes(settings, graphs, monkeypatch):
    if graphs:
        replay.install(monkeypatch)
    model, stats = tiny.build("llama"), Stats()
    settings = settings | {"max_new_tokens": 80, "eos_token_id": END}
    torch.manual_seed(0)
    expected = model.generate(PROMPT, **settings, logits_processor=[Constraint(PATTERN)])
    torch.manual_seed(0)
    options = {"grammar": matcher(), "cuda_graph": graphs, "nodes": 15, "stats": stats}
    assert generate(model, PROMPT, **settings, **options).equal(expected)
    assert expected[0, -1] == END
    assert stats.tokens_per_pass > 3


def test_a_row_with_its_parents_mask_fails(monkeypatch):
    plant(monkeypatch, EveryRow.lay_masks, ".after(int(tree.tokens[at, row]))", "")
    with pytest.raises((AssertionError, RuntimeError)):
        test_a_grammar_gives_plain_decodings_text_in_fewer_passes({}, True, monkeypatch)


@pytest.mark.parametrize("name", ["eagle3", "hybrid"])
def test_a_grammar_with_a_head_and_on_a_hybrid(name):
    model = load_target() if name == "eagle3" else families.build("qwen3_5_text")
    options = {"drafter": TINY / name} if name == "eagle3" else {}
    settings = {"max_new_tokens": 80, "eos_token_id": END}
    found = generate(model, PROMPT, **settings, **options, grammar=matcher())
    assert found.equal(generate(model, PROMPT, **settings, grammar=matcher(), nodes=0))
    new = found[0, PROMPT.shape[1] : -1].tolist()
    assert matcher().validate_tokens([*new, END]) == len(new) + 1


@pytest.mark.parametrize("keeps_logits", [False, True])
def test_a_batch_with_some_grammars(keeps_logits):
    model, patterns = tiny.model("llama"), [PATTERN, None, "[a-c]{4}d"]
    settings = {"max_new_tokens": 40, "eos_token_id": END, "return_dict_in_generate": True}
    settings["output_logits"] = keeps_logits
    expected = model.generate(**BATCH, **settings, logits_processor=[Constraint(*patterns)])
    found = generate(model, **BATCH, **settings, grammar=[p and matcher(p) for p in patterns])
    assert found.sequences.equal(expected.sequences)
    assert not keeps_logits or torch.stack(found.logits).isfinite().all()


def test_no_forbidden_token_is_drafted_and_forced_ones_need_no_drafter(monkeypatch):
    trees, run = [], Runner.run
    monkeypatch.setattr(
        Runner, "run", lambda own, *plan: trees.append(copy.copy(plan[0])) or run(own, *plan)
    )
    model, settings = tiny.model("llama"), {"max_new_tokens": 30, "nodes": 31, "eos_token_id": END}
    generate(model, PROMPT, **settings, grammar=matcher("[bdfhj]{25}"), prediction=range(20))
    drafted = {token for tree in trees for token in tree.tokens[0, 1 : tree.sizes[0]].tolist()}
    assert drafted
    assert drafted <= {1, 3, 5, 7, 9}
    trees.clear()
    generate(model, PROMPT, **settings, grammar=matcher("abcdefghijklmnopqrst"), drafter=Silent())
    assert len(trees) == 1


@pytest.mark.parametrize("graphs", [False, True])
def test_in_an_engine_each_request_has_its_own_grammar_and_logprobs(graphs, monkeypatch):
    if graphs:
        replay.install(monkeypatch)
    model, shared = tiny.build("llama"), matcher()
    engine = Engine(model, max_batch=3, cuda_graph=graphs, nodes=7)
    kinds = [
        {"grammar": shared},
        {},
        {"grammar": shared, "do_sample": True, "seed": 4},
        {"grammar": shared},
    ]
    kinds = [each | {"max_new_tokens": 40, "eos_token_id": END, "logprobs": 2} for each in kinds]
    requests = [engine.add(PROMPT[0, at:], **each) for at, each in enumerate(kinds)]
    drain(engine)
    for at, (request, settings) in enumerate(zip(requests, kinds, strict=True)):
        assert request.tokens == answer(Engine(model, nodes=0), PROMPT[0, at:], **settings).tokens
        text = torch.tensor([PROMPT[0, at:].tolist() + request.tokens])
        expected = model(text).logits[0, -len(request.tokens) - 1 : -1].log_softmax(-1).detach()
        for token, found, own in zip(request.tokens, request.logprobs, expected, strict=True):
            assert found.logprob == pytest.approx(own[token].item(), abs=1e-3)
            assert list(found.top) == own.topk(2).indices.tolist()


def test_a_grammar_that_cannot_go_on_ends_its_request_alone():
    engine = Engine(tiny.model("llama"))
    stuck = engine.add([1], grammar=matcher("ab"), eos_token_id=END, min_new_tokens=5)
    free = answer(engine, [1], max_new_tokens=9)
    assert (stuck.tokens, stuck.finish_reason, len(free.tokens)) == ([0, 1], "error", 9)


def test_a_generator_gives_the_text_of_torchs_seed():
    model, settings = tiny.model("llama"), {"max_new_tokens": 30, "do_sample": True}
    torch.manual_seed(5)
    expected = model.generate(PROMPT, **settings)[0, -30:].tolist()
    generator = torch.Generator().manual_seed(5)
    assert answer(Engine(model), PROMPT, **settings, generator=generator).tokens == expected
    with pytest.raises(ValueError, match="give one of them"):
        Engine(model).add(PROMPT, generator=generator, seed=1)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"prediction": "abc"}, TypeError, "prediction must be a sequence of token ids"),
        ({"prediction": [0.5]}, TypeError, "prediction must be a sequence of token ids"),
        ({"prediction": 3}, TypeError, "prediction must be a sequence of token ids"),
        ({"prediction": [-1]}, ValueError, "prediction must have tokens in"),
        ({"prediction": [[1], [2]]}, ValueError, "one for each of 1 requests"),
        ({"grammar": "[a-z]"}, TypeError, "LLMatcher"),
        ({"grammar": matcher("(")}, ValueError, "grammar is not valid"),
    ],
)
def test_bad_input_is_named(options, kind, message):
    with pytest.raises(kind, match=message):
        generate(tiny.model("llama"), PROMPT, **options)


@pytest.mark.filterwarnings("ignore:this call runs without treespec")
def test_a_call_that_trees_cannot_serve_never_drops_its_grammar():
    model, beams = enable(tiny.build("llama")), {"num_beams": 2, "max_new_tokens": 3}
    assert model.generate(PROMPT, **beams, prediction=[1]).shape[1] == PROMPT.shape[1] + 3
    with pytest.raises(ValueError, match="beam search"):
        model.generate(PROMPT, **beams, grammar=matcher())


def test_a_grammar_must_end_with_the_models_eos():
    model = tiny.build("llama")
    with pytest.raises(ValueError, match=rf"token {END}, but eos_token_id is \[3\]"):
        generate(model, PROMPT, max_new_tokens=2, grammar=matcher(), eos_token_id=3)
    generate(model, PROMPT, max_new_tokens=2, grammar=matcher(), eos_token_id=[3, END])
