"""Inputs besides tokens: images, embeddings and token types."""

import pytest
import torch
import transformers as hf

from tests.hf import families
from tests.hf.families import check, prompt
from tests.hf.planting import plant
from treespec.hf import Stats, generate
from treespec.targets import _row_inputs
from treespec.targets._transformers import CACHE

IMAGE, START = 90, 91
SQUARE = {"image_size": 28, "patch_size": 7}
QWEN = {"image_token_id": IMAGE, "vision_start_token_id": START}
pytestmark = pytest.mark.filterwarnings("error:treespec decodes")


def with_images(kind):
    """A model, and a padded batch with an image in each request."""
    torch.manual_seed(0)
    inputs, extra = prompt(2, 30), {"pixel_values": torch.randn(2, 3, 28, 28)}
    ids, count = inputs["input_ids"].clamp_(max=IMAGE - 1), 16
    if kind == "llava":
        model = families.build(kind, image_token_index=IMAGE, vision_config=SQUARE)
    elif kind in ("gemma3", "paligemma"):
        sizes = {"mm_tokens_per_image": 4} if kind == "gemma3" else {"projection_dim": 64}
        model = families.build(kind, image_token_index=IMAGE, vision_config=SQUARE, **sizes)
        count = 4 if kind == "gemma3" else 16
    else:
        vision = {"deepstack_visual_indexes": [0]} if kind == "qwen3_vl" else {"window_size": 56}
        model = families.build(kind, **QWEN, vision_config=vision)
        patch = 2 * 3 * model.config.vision_config.patch_size**2
        grids = torch.tensor([[1, 8, 8], [1, 4, 16]])
        extra = {"pixel_values": torch.randn(128, patch), "image_grid_thw": grids}
    ids[:, 5], ids[:, 6 : 6 + count] = START, IMAGE
    if kind == "gemma3":
        torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
        extra["token_type_ids"] = (ids == IMAGE).long()
    elif kind == "paligemma":
        extra["token_type_ids"] = torch.zeros_like(ids)
    elif "qwen" in kind:
        extra["mm_token_type_ids"] = (ids == IMAGE).long()
    return model, inputs | extra


@pytest.mark.parametrize("kind", ["llava", "gemma3", "paligemma", "qwen2_5_vl", "qwen3_vl"])
def test_an_image_in_each_request(kind):
    (model, inputs), method = with_images(kind), "chain" if kind == "paligemma" else "tree"
    check(model, inputs, method, output_logits=True, suppress_tokens=[IMAGE])
    check(model, inputs, method)
    blank = inputs | {"pixel_values": 0 * inputs["pixel_values"]}
    assert not torch.equal(*(model.generate(**each, max_new_tokens=9) for each in (inputs, blank)))


def test_qwens_positions_fall_behind_after_an_image(monkeypatch):
    model, inputs = with_images("qwen3_vl")
    plant(monkeypatch, _row_inputs.read_row_inputs, "positions[..., -1]", "positions[:1, :, -1]")
    generate(model, **inputs, max_new_tokens=1)
    with pytest.raises(AssertionError):
        check(model, inputs, output_logits=True)


def test_qwens_positions_in_the_turn_after_an_image():
    model, inputs = with_images("qwen3_vl")
    cache = hf.DynamicCache(config=model.config)
    text = generate(model, **inputs, max_new_tokens=9, suppress_tokens=[IMAGE], **{CACHE: cache})
    text = torch.cat([text, text[:, -5:]], 1)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 14), value=1)
    check(model, {"input_ids": text, "attention_mask": mask}, output_logits=True, **{CACHE: cache})


@pytest.mark.parametrize(("kind", "value"), [("gemma3", 0), ("gpt2", 7)])
def test_token_types(kind, value):
    inputs = prompt(2, 9)
    types = torch.tensor([[value], [2 * value]]).expand(-1, 9)
    check(families.model(kind), inputs | {"token_type_ids": types}, output_logits=True)


def test_images_that_are_seen_from_both_sides_in_a_causal_text():
    check(families.build("gemma4_text", use_bidirectional_attention="vision"), prompt(2, 15))


@pytest.mark.parametrize("with_ids", [False, True])
@pytest.mark.parametrize("kind", ["llama", "qwen3_5_text", "bloom"])
def test_a_prompt_of_embeddings(kind, with_ids):
    model, inputs = families.model(kind), prompt(2, 9)
    ids = inputs["input_ids"] if with_ids else inputs.pop("input_ids")
    inputs["inputs_embeds"] = model.get_input_embeddings()(ids).detach() * 2
    check(model, inputs, "chain" if kind == "bloom" else "tree", output_logits=True)
    expected = model.generate(**inputs, max_new_tokens=20)
    for options in {}, {"assistant_model": families.model("mistral")}:
        assert torch.equal(generate(model, **inputs, max_new_tokens=20, **options), expected)


def test_an_input_that_every_step_takes():
    model, stats = families.build("gpt2", add_cross_attention=True), Stats()
    inputs = prompt(2, 9) | {"encoder_hidden_states": torch.randn(2, 5, 64)}
    cache = hf.EncoderDecoderCache(hf.DynamicCache(), hf.DynamicCache())
    stats = check(model, inputs, "chain", output_logits=True, **{CACHE: cache})
    assert stats.reason


def test_without_a_cache_new_tokens_join_an_image_that_ends_the_prompt():
    model, inputs = with_images("gemma3")
    inputs = {name: each[:, :10] if each.ndim == 2 else each for name, each in inputs.items()}
    with pytest.warns(RuntimeWarning, match="use_cache=False may change"):
        check(model, inputs, "plain", 12, use_cache=False, suppress_tokens=[IMAGE])
