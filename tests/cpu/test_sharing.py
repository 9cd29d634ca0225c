import threading

import pytest
import torch

from tests.hf import tiny
from treespec.cpu import _kernels, _sharing
from treespec.hf import generate


@pytest.mark.parametrize(("share", "threads", "teams"), [(0.5, 2, 1), (0.95, 2, 0), (0.5, 1, 0)])
def test_one_extra_team_is_held_while_the_core_is_shared(monkeypatch, share, threads, teams):
    now, sizes, start_team = [0.0], [], _kernels.start_team

    def clock():
        now[0] += 0.03
        return now[0]

    monkeypatch.setattr(_sharing, "perf_counter", clock)
    monkeypatch.setattr(_sharing, "thread_time", lambda: share * now[0])
    monkeypatch.setattr(_sharing, "sleep", lambda _: None)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr(_kernels, "start_team", lambda n: sizes.append(n) or start_team(n))
    monkeypatch.setattr("treespec.decode._batch.SHARING", sharing := _sharing.Sharing())
    monkeypatch.setattr("treespec.targets._plain.SHARING", sharing)
    monkeypatch.setattr("os.environ", {})
    before = set(threading.enumerate())
    generate(tiny.model("llama"), tiny.PROMPT, max_new_tokens=30, nodes=0)
    for each in set(threading.enumerate()) - before:
        each.join()
    assert len(sizes) == teams
