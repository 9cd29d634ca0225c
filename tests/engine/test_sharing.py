"""A long text takes neither the other slots' memory nor the other requests' turns."""

import psutil
import pytest
import torch

from tests.engine.test_engine import MODELS, answer, come_and_go, drain
from tests.hf import replay, tiny
from tests.selection import long_but
from treespec.engine import _engine
from treespec.hf import Engine
from treespec.targets import _kv


def test_a_long_text_takes_the_memory_of_one_slot():
    model = tiny.build("llama", head_dim=256, max_position_embeddings=2048)
    engine = Engine(model, max_batch=64)

    def memory_after(length):
        answer(engine, [1] * length, max_new_tokens=2, cache_key="kept")
        return psutil.Process().memory_info().rss

    before, after = memory_after(3), memory_after(1000)
    whole = engine._batch.slots.workspace.nbytes
    assert whole > 2**28
    assert after - before < whole / 4


@pytest.mark.parametrize("graphs", [False, True])
def test_the_cache_shrinks_once_a_long_text_is_gone(graphs, monkeypatch):
    replay.install(monkeypatch)
    for name, value in {"IDLE_BYTES": 0, "ROOMY_SHARE": 0, "SPARE": 8, "SPARE_CAPTURED": 8}.items():
        monkeypatch.setattr(_kv, name, value)
    model = tiny.build("llama", max_position_embeddings=2048)
    engine = Engine(model, max_batch=2, cuda_graph=graphs, nodes=3)

    def capacity_after(length, key):
        request = answer(engine, [2] * length, max_new_tokens=4, cache_key=key)
        assert request.error is None
        return engine._batch.target.cache.groups[0].capacity, request.cached_tokens

    capacity_after(20, "a")
    assert capacity_after(600, None)[0] <= _kv.BUCKET
    assert capacity_after(600, "a") > (600, 0)
    assert capacity_after(601, "a")[1] >= 600
    capacity_after(5, "b")
    assert capacity_after(5, "c")[0] <= _kv.BUCKET


@pytest.mark.parametrize("name", long_but(MODELS, "windows", "own attention", "eagle3"))
def test_shrinking_changes_no_logit(name, monkeypatch):
    add = Engine.add

    def add_some_without_a_key(engine, ids, **settings):
        return add(engine, ids, **settings | ({"cache_key": None} if len(ids) % 2 else {}))

    monkeypatch.setattr(Engine, "add", add_some_without_a_key)
    monkeypatch.setattr(_kv.LayerGroup, "is_oversized", lambda *_: True)
    come_and_go(name, 2, monkeypatch)


@pytest.mark.parametrize("slots", [1, 3])
def test_a_short_prompt_overtakes_a_long_prefill_if_it_has_a_slot(slots, monkeypatch):
    monkeypatch.setattr(_engine, "CPU_CHUNK", 4)
    model, prompts = tiny.model("llama"), [[1, 2, 3] * 30, [4, 5] * 15, [6, 7]]
    engine, requests = Engine(model, max_batch=slots), []
    for each in prompts:
        requests.append(engine.add(each, max_new_tokens=3))
        engine.step()
    assert [bool(each.tokens) for each in requests] == [False, False, slots > 1]
    engine.abort(requests.pop(1))
    drain(engine)
    for request in requests:
        plain = model.generate(torch.tensor([request.prompt]), max_new_tokens=3)
        assert request.tokens == plain[0, -3:].tolist()


def test_a_request_may_be_added_while_the_engine_looks_for_a_short_one():
    engine = Engine(tiny.build("llama"))
    engine.chunk = 4

    class AddsOne(list):
        def __len__(self):
            engine.add([1] * 50, max_new_tokens=1)  # as another thread might
            return 50

    engine.add([3] * 40, max_new_tokens=1)
    engine.step()
    job = engine.read([2] * 50, None, {"max_new_tokens": 1})
    job.prompt = AddsOne()
    engine.queue(job)
    engine.step()
    assert engine.waiting == 2
