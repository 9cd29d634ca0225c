"""Sampling's filters keep the very tokens that transformers' keep."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers as hf

from treespec.decode import _sampling
from treespec.decode._request import Request, Rule, Sampling
from treespec.decode._slots import Slots
from treespec.decode._workspace import Workspace

VOCABULARY = 5000
LOGITS = {
    "no ties": lambda shape: 3 * torch.randn(shape),
    "bfloat16": lambda shape: (20 + torch.randn(shape)).bfloat16().float(),
    "many ties": lambda shape: torch.randn(shape).round(),
    "all tie": torch.zeros,
    "ten tie": lambda shape: (torch.rand(shape).argsort() < 10) * 9.0,
    "few allowed": lambda shape: torch.randn(shape).where(torch.arange(shape[1]) < 3, -torch.inf),
}
SETTINGS = [
    *((top_k, top_p) for top_k in (1, 10, 20, 64) for top_p in (1e-9, 0.5, 0.7, 0.8, 0.95, 1)),
    (0, 1),
]


def kept_tokens(logits, settings, monkeypatch):
    requests = [
        Request(
            prompt=[],
            limit=1,
            end_tokens=set(),
            sampling=Sampling(rule=Rule.TORCH, top_k=top_k, top_p=top_p),
            slot=slot,
        )
        for slot, (top_k, top_p) in enumerate(settings)
    ]
    sampler, seen = (
        _sampling.Sampler(Slots(Workspace(logits.device), len(logits))),
        SimpleNamespace(),
    )
    sampler.add(requests, VOCABULARY)
    monkeypatch.setattr(_sampling, "argmax", lambda x: setattr(seen, "odds", x) or x.argmax(-1))
    slots = torch.arange(len(logits), device=logits.device)
    sampler.by_noise(logits, slots, torch.ones_like(logits), _sampling.mode_of(requests))
    return seen.odds > 0


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", LOGITS)
def test_top_p_after_top_k_sorts_no_vocabulary(kind, place, monkeypatch):
    torch.manual_seed(0)
    if place == "cpu":  # as on a GPU
        monkeypatch.setattr(torch, "sort", partial(torch.sort, stable=True))
        monkeypatch.setattr(_sampling, "_sorts_ties_in_order", lambda _: True)
    settings = SETTINGS * 4
    logits, expected = LOGITS[kind]((len(settings), VOCABULARY)).to(place), []
    for scores, (top_k, top_p) in zip(logits[:, None], settings, strict=True):
        scores = hf.TopKLogitsWarper(top_k or VOCABULARY)(None, scores)
        expected.append(hf.TopPLogitsWarper(top_p)(None, scores) if top_p < 1 else scores)
    expected = torch.cat(expected).softmax(-1) > 0
    monkeypatch.setattr(torch.Tensor, "sort", None)
    wrong = (kept_tokens(logits, settings, monkeypatch) != expected).any(1).cpu()
    assert not [settings[at] for at in np.flatnonzero(wrong)]


@pytest.mark.parametrize("top_k", [0, 10])
def test_the_cpu_breaks_ties_as_its_own_sort_does(top_k, monkeypatch):
    torch.manual_seed(0)
    logits = LOGITS["many ties"]((2, VOCABULARY))
    first, second = (hf.TopKLogitsWarper(each or VOCABULARY) for each in (top_k, 20))
    limited = torch.cat([first(None, logits[:1]), second(None, logits[1:])])
    expected = hf.TopPLogitsWarper(0.7)(None, limited).isfinite()
    assert torch.equal(kept_tokens(logits, [(top_k, 0.7), (20, 0.7)], monkeypatch), expected)
