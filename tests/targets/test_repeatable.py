"""Where a pass's width can change the text, the width must not depend on timings."""

import random

import pytest
import torch

from tests.hf import families
from tests.hf.families import prompt
from tests.hf.two_ranks import Witness
from treespec.decode import _stats
from treespec.hf import generate


def trees_under_two_clocks(model, monkeypatch, **options):
    found = []
    for seed in range(2):
        clock, rng, trees = [0.0], random.Random(seed), []

        def now(clock=clock, rng=rng):
            clock[0] += rng.lognormvariate(-5, 2)
            return clock[0]

        monkeypatch.setattr(_stats, "perf_counter", now)
        generate(model, **prompt(2, 9), max_new_tokens=40, drafter=Witness(trees), **options)
        found.append(trees)
    assert max(len(tokens) for trees in found for tokens, _ in trees) > 1
    return found


@pytest.mark.parametrize(
    ("kind", "attention"),
    [("exaone4", "eager"), ("qwen3_5_text", None), ("bloom", None), ("glm4_moe", None)],
)
def test_half_precision_on_torchs_arithmetic(kind, attention, monkeypatch):
    first, second = trees_under_two_clocks(families.build(kind, attention).bfloat16(), monkeypatch)
    assert first == second


def test_autocast(monkeypatch):
    with torch.autocast("cpu"):
        first, second = trees_under_two_clocks(families.build("llama"), monkeypatch)
    assert first == second


@pytest.mark.parametrize(
    ("kind", "dtype"), [("llama", torch.bfloat16), ("glm4_moe", torch.float32)]
)
def test_elsewhere_the_clock_sizes_the_trees(kind, dtype, monkeypatch):
    first, second = trees_under_two_clocks(families.build(kind).to(dtype), monkeypatch)
    assert first != second
