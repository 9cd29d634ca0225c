"""Models as people set them up: compiled, wrapped, and shared between threads."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from tests.hf import tiny
from tests.hf.comparing import hedging
from tests.hf.tiny import BATCH, PROMPT
from treespec.hf import generate, prepack
from treespec.targets._attention import OwnAttention
from treespec.targets.exactness import _method


def test_compiled_models():
    model = tiny.model("llama")
    wrapped = torch.compile(model, backend="eager")
    found = generate(wrapped, PROMPT, max_new_tokens=9, assistant_model=wrapped)
    assert torch.equal(found, model.generate(PROMPT, max_new_tokens=9))


@pytest.mark.parametrize("way", ["forward", "in place", "wrapped"])
def test_compiled_layers_stay_compiled_with_tree_attention(way):
    torch.compiler.reset()
    model, graphs = tiny.build("llama"), []

    def backend(graph, _):
        graphs.append(graph.code)
        return graph

    layers = model.model.layers
    if way == "forward":
        layers[0].forward = torch.compile(layers[0].forward, backend=backend)
    elif way == "in place":
        layers[0].compile(backend=backend)
    else:
        layers[0] = torch.compile(layers[0], backend=backend)
    expected = tiny.model("llama").generate(PROMPT, max_new_tokens=9)
    counts = []
    for _ in range(2):
        found = generate(model, PROMPT, max_new_tokens=9, nodes=0)
        assert torch.equal(found, expected)
        counts.append(len(graphs))
    assert any("_attend_in_pass" in each for each in graphs)
    assert counts[0] == counts[1]


@pytest.mark.parametrize(
    ("family", "setup"),
    [("gemma3_text", "stock"), ("llama", "prepacked"), ("llama", "own attention")],
)
@torch._dynamo.config.patch(cache_size_limit=8)
@pytest.mark.long
def test_a_forward_compiled_as_one_graph(family, setup, monkeypatch):
    if setup == "own attention":
        monkeypatch.setattr(_method, "tree_attention_for", lambda _: OwnAttention)
    torch.compiler.reset()
    model, stock, counter = tiny.build(family), tiny.model(family), CompileCounter()
    if setup == "prepacked":
        prepack(model)
    model.forward = torch.compile(model.forward, backend=counter, fullgraph=True)
    calls = [({"input_ids": PROMPT[:, :length]}, length) for length in (9, 4, 7)]
    counts = []
    for inputs, nodes in [*calls, (BATCH, 15), *calls, (BATCH, None)]:
        expected = stock.generate(**inputs, max_new_tokens=150)
        drafter = hedging(expected[:, -150:])
        found = generate(model, **inputs, max_new_tokens=150, drafter=drafter, nodes=nodes)
        assert torch.equal(found, expected)
        counts.append(counter.frame_count)
    assert 0 < counts[3] == counts[6]
    assert counts[-1] <= 8 or setup == "own attention"
    for length in range(2, 6):  # Plain decoding can still compile what it needs.
        model.generate(PROMPT[:, :length], max_new_tokens=3, output_scores=True)


def test_threads_share_a_model_with_each_other_and_with_plain_decoding():
    model = tiny.model("gemma3_text")
    expected = model.generate(**BATCH, max_new_tokens=60)

    def decode(turn):
        if turn % 3 == 0:
            return model.generate(**BATCH, max_new_tokens=60)
        drafter = hedging(expected[:, -60:])
        return generate(model, **BATCH, max_new_tokens=60, drafter=drafter, nodes=turn)

    with ThreadPoolExecutor(3) as pool:
        assert all(torch.equal(each, expected) for each in pool.map(decode, range(9)))


@pytest.mark.large
@pytest.mark.long
def test_a_device_that_the_core_cannot_reach():
    command = [sys.executable, "-m", "tests.hf.other_device"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert result.stdout == "equal\n", result.stderr[-2000:]
