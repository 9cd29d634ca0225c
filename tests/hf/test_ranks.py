import json
import os
import subprocess
import sys

import pytest

from tests.hf import tiny
from tests.hf.two_ranks import decode


@pytest.mark.large
@pytest.mark.long
def test_two_ranks_build_the_same_trees_and_emit_what_one_process_does(tmp_path):
    tiny.model("llama").save_pretrained(tmp_path)
    shared = {**os.environ, "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "tests.hf.two_ranks", tmp_path]
    ranks = [subprocess.Popen(command, env={**shared, "RANK": n, "LOCAL_RANK": n}) for n in "01"]
    try:
        assert [rank.wait(240) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    first, second = (json.loads((tmp_path / f"{n}.json").read_text()) for n in "01")
    assert first == second
    assert first["texts"] == decode(tiny.model("llama"), [])
    assert len({len(tokens) for tokens, _ in first["trees"]}) > 1
