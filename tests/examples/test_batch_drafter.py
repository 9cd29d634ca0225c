import runpy
from pathlib import Path

import pytest
import torch


@pytest.mark.large
def test_it_gives_plain_decodings_text_in_fewer_passes():
    script = Path(__file__).parents[2] / "examples" / "batch_drafter.py"
    names = runpy.run_path(str(script), run_name="__main__")
    expected = names["model"].generate(**names["inputs"], max_new_tokens=16)
    assert torch.equal(names["output"], expected)
    assert names["stats"].tokens_per_pass > 2
