"""Real models that read an image, a sound, or a text through an encoder."""

import numpy as np
import pytest
import torch

from tests.hf.families import Decoys
from treespec.hf import Stats, generate

pytest.importorskip("matplotlib")  # `make test-gpu` does without it.
from bench import media

pytestmark = [pytest.mark.large, pytest.mark.filterwarnings("error:treespec decodes")]


def hum(text):
    """Returns a synthetic sound. It needs no speech synthesiser, and Whisper hears words in it."""
    return np.sin(np.arange(3 * media.RATE, dtype=np.float32) ** 1.1 / len(text) ** 0.5)


@pytest.mark.parametrize(
    ("work", "method"),
    [
        pytest.param(media.vision, "tree", marks=pytest.mark.long),
        (lambda: media.speech(hum), "chain"),
        (media.text, "chain"),
    ],
    ids=["SmolVLM", "whisper", "flan-t5"],
)
def test_the_text_and_logits_equal_plain_decoding(work, method, monkeypatch):
    (model, calls), stats = work(), Stats()
    monkeypatch.setattr("tests.hf.families.VOCABULARY", model.config.get_text_config().vocab_size)
    options = {"max_new_tokens": 12, "min_new_tokens": 12, "output_logits": True}
    options |= {**calls[0], "return_dict_in_generate": True}
    expected = model.generate(**options)
    drafter = Decoys(expected.sequences[:, -12:], method == "tree")
    found = generate(model, **options, drafter=drafter, nodes=20, stats=stats)
    assert torch.equal(found.sequences, expected.sequences)
    torch.testing.assert_close(found.logits, expected.logits, atol=1e-3, rtol=0)
    assert stats.method == method
    assert stats.drafted >= 5
