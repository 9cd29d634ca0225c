"""The drafting behind the plug-ins, in a made-up engine. tests/sglang runs it in the real one."""

import subprocess
import sys
from importlib.metadata import entry_points
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import treespec as ts
from treespec.integrations import sglang
from treespec.integrations._drafting import (
    INDEXED_IN_A_STEP,
    MAX_INDEXED,
    SHARING_VARIABLE,
    EngineDrafting,
    Text,
)
from treespec.speculation import _planner

WIDTH, VOCABULARY = 12, 30
# The made-up model's logits, indexed by the text's last two tokens.
LOGITS = torch.randn(VOCABULARY, VOCABULARY, VOCABULARY, generator=torch.manual_seed(0))


@pytest.fixture(autouse=True)
def free_drafts(monkeypatch):
    """The made-up model is so quick that no drafter would pay for its real time."""
    monkeypatch.setattr(_planner, "perf_counter", lambda: 0.0)


class Request:
    def __init__(self, *prompt):
        self.prompt, self.output = prompt, []

    @property
    def text(self):
        return [*self.prompt, *self.output]


def step(drafting, requests):
    fields = np.full((2, len(requests), WIDTH), -7)
    drafting.propose(requests, [Text(each.prompt, each.output) for each in requests], out=fields)
    tree, before = ts.Tree(*fields), np.take_along_axis(*fields, axis=1)
    assert tree.tokens[:, 0].tolist() == [each.text[-1] for each in requests]
    before[:, 0] = [each.text[-2] for each in requests]
    logits = LOGITS[before, fields[0]]
    emitted = ts.accept_greedy(tree, logits).tolist()
    drafting.update(requests, emitted, logits.flatten(0, 1))
    for request, tokens in zip(requests, emitted, strict=True):
        request.output += tokens
    return tree


def steps_for(drafting, request, tokens=100):
    trees = []
    while len(request.output) < tokens:
        trees.append(step(drafting, [request]))
    return trees


@pytest.mark.parametrize("branching", [True, False])
def test_every_row_is_real_and_siblings_differ(branching):
    trees = steps_for(EngineDrafting(WIDTH, branching, VOCABULARY, 4), Request(1, 2))
    assert len(trees) < 70
    for tree in trees:
        assert tree.sizes == WIDTH
        assert len(set(zip(tree.parents[0, 1:], tree.tokens[0, 1:], strict=True))) == WIDTH - 1
    assert any(tree.depths.max() < WIDTH - 1 for tree in trees) == branching


def test_spare_rows_guess_the_commonest_tokens():
    tree = step(EngineDrafting(WIDTH, True, VOCABULARY, 4), [Request(4, 5, 4, 6, 4, 5, 9)])[0]
    assert tree.tokens[tree.depths == 1].tolist() == [4, 5, 6, 9]


def test_without_a_clock_a_requests_trees_do_not_depend_on_its_neighbours():
    apart, drafting = (EngineDrafting(WIDTH, True, VOCABULARY, 4, is_timed=False) for _ in range(2))
    alone, request, others = steps_for(apart, Request(1, 2), 40), Request(1, 2), [Request(1, 2)]
    steps_for(drafting, others[0])
    for turn, expected in enumerate(alone):
        others = [*others[-2:], Request(turn % VOCABULARY, 3)]
        assert step(drafting, [*others, request])[-1].tokens.tolist() == expected.tokens[0].tolist()


def test_it_learns_across_requests_if_asked_until_it_is_cleared(monkeypatch):
    monkeypatch.setenv(SHARING_VARIABLE, "1")
    drafting = EngineDrafting(WIDTH, True, VOCABULARY, 4)
    first, second = (len(steps_for(drafting, Request(1, 2))) for _ in range(2))
    drafting.clear()
    assert second < first == len(steps_for(drafting, Request(1, 2)))
    monkeypatch.setenv(SHARING_VARIABLE, "yes")
    with pytest.raises(ValueError, match="must be 0 or 1"):
        EngineDrafting(WIDTH, True, VOCABULARY, 4)


def test_a_request_that_leaves_in_any_way_is_forgotten():
    drafting, requests = (
        EngineDrafting(WIDTH, True, VOCABULARY, 4),
        [Request(1, token) for token in range(4)],
    )
    step(drafting, requests)
    step(drafting, requests[1:])
    assert set(drafting.requests) == set(requests[1:])
    drafting.forget(lambda key: key is requests[1])
    requests.pop()
    assert set(drafting.requests) == {requests[2]}


def test_a_text_that_the_engine_changed_starts_again():
    drafting, request = EngineDrafting(WIDTH, True, VOCABULARY, 4), Request(1, 2)
    steps_for(drafting, request, 10)
    request.output[-1] = (request.output[-1] + 1) % VOCABULARY
    step(drafting, [request])  # `step` asserts that the tree's root is the changed token.
    request.output += [5, 6, 7, 8, 5, 6, 7, request.output[-1]] * 2
    assert 5 in step(drafting, [request]).tokens[0, 1:]


def test_only_tokens_of_the_prompts_tail_are_drafted():
    request = Request(*[7] * MAX_INDEXED, *[-1, 10**6, 10**6, 4] * (MAX_INDEXED // 4), 1, 2)
    tree = step(EngineDrafting(WIDTH, True, VOCABULARY, 4), [request])
    assert set(tree.tokens[0].tolist()) - {0} == {1, 2, 4}


def test_a_long_prompt_is_indexed_over_several_steps():
    """The prompt's start shows how the text continues. Lookup must find that after indexing."""
    short, drafting = Request(1, 2), EngineDrafting(WIDTH, True, VOCABULARY, 4)
    steps_for(drafting, short, 30)
    long = Request(*short.text, *[0] * 3 * INDEXED_IN_A_STEP, 1, 2)
    for _ in range(2):  # The lookup is still reading, so only tokens of the tail are guessed.
        assert {*step(drafting, [long]).tokens[0].tolist()} <= {0, 1, 2, *long.output}
    before = len(long.output)
    step(drafting, [long])
    assert len(long.output) - before > 3


def test_tokens_that_are_no_path_of_the_tree_start_the_request_again():
    drafting, request = EngineDrafting(WIDTH, True, VOCABULARY, 4), Request(1, 2)
    step(drafting, [request])
    drafting.propose([request], [Text(request.prompt, request.output)], np.zeros((2, 1, WIDTH)))
    drafting.update([request], [[29, 29, 29]], torch.zeros(WIDTH, VOCABULARY))
    assert not drafting.requests
    request.output += [29, 29, 29]
    assert 29 in step(drafting, [request]).tokens[0, 1:]


def test_the_entry_point_loads_without_transformers():
    (entry,) = (
        each for each in entry_points(group="sglang.srt.plugins") if each.name == "treespec"
    )
    code = (
        f"import sys, {entry.module}, treespec.integrations._drafting; "
        "sys.exit(bool({'treespec.hf', 'transformers'} & set(sys.modules)))"
    )
    assert entry.load() is sglang.register
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_an_sglang_without_the_registry_is_told_which_one_is_needed(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "sglang", SimpleNamespace(__version__="0.4.6"))
    sglang.register()
    assert "needs SGLang 1.0.x, and this is 0.4.6" in caplog.text
