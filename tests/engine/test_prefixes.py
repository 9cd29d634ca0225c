"""A request reuses an earlier request's KV cache only where its own would be the same."""

import peft
import pytest
import torch

from tests.engine.test_engine import answer, drain
from tests.heads.test_decoding import TINY, load_target
from tests.hf import families, tiny
from tests.targets.test_inputs import IMAGE, with_images
from treespec.engine._jobs import read_job
from treespec.hf import Engine
from treespec.targets._models import PER_TOKEN
from treespec.targets._transformers import CACHE

FIRST = [3, 5, 7, 3, 5, 9, 11, 3, 5, 8, 2, 2, 6, 4]


def cached(engine, model, ids, key="a", **settings):
    """Returns how many prompt tokens were reused, and asserts that the answer is plain
    decoding's.
    """
    settings["max_new_tokens"] = 10
    request = answer(engine, ids, cache_key=key, **settings)
    expected = model.generate(input_ids=torch.tensor([ids]), **settings)
    assert request.tokens == expected[0, len(ids) :].tolist(), request.error
    return request.cached_tokens


def first_turn(model, new_tokens=10, **options):
    engine = Engine(model, max_batch=4, **options)
    return engine, FIRST + answer(engine, FIRST, cache_key="a", max_new_tokens=new_tokens).tokens


def test_the_common_prefix_of_an_equal_key():
    model = tiny.model("llama")
    engine, text = first_turn(model)
    assert cached(engine, model, [*text[:5], 1, 1]) == 5
    assert cached(engine, model, [*text, 4], "b") == 0
    assert cached(engine, model, [*text, 4], None) == 0
    assert cached(engine, model, [*text, 4], None) == 0
    assert cached(engine, model, [*text, 4]) == len(text) - 1
    assert cached(engine, model, FIRST) == len(FIRST) - 1


def test_a_cache_stays_until_its_slot_is_needed():
    model = tiny.model("llama")
    engine, text = first_turn(model)
    for key in range(3):
        engine.add([1, 2], cache_key=key, max_new_tokens=40)
    drain(engine)
    assert cached(engine, model, [*text, 4]) == len(text) - 1
    for key in range(4):
        answer(engine, [2, 1], cache_key=key, max_new_tokens=1)
    assert cached(engine, model, [*text, 4]) == 0


def test_a_window_cannot_go_back_far():
    model = tiny.model("gemma3_text")
    engine, text = first_turn(model)
    assert cached(engine, model, [*text[:9], 1]) == 0
    assert cached(engine, model, [*text, 4]) == len(text) - 1
    engine, text = first_turn(model)
    assert cached(engine, model, [*text[:18], 23]) == 18
    engine, text = first_turn(model, 200)
    assert cached(engine, model, [*text[:18], 23]) == 0


@pytest.mark.parametrize("kind", ["qwen3_5_text", "lfm2", "mamba2"])
def test_a_recurrent_state_goes_back_only_to_the_prompts_end(kind):
    model = families.model(kind)
    engine, text = first_turn(model)
    found = [cached(engine, model, ids) for ids in ([*FIRST[:9], 1], [*text, 4])]
    engine, text = first_turn(model)
    found.append(cached(engine, model, [*text[:18], 95]))
    # The oldest supported transformers is unreliable when it reads several tokens after a cached
    # recurrent state, so nothing is reused there.
    is_trusted = CACHE == "cache" or kind == "lfm2"
    assert found == ([0, len(text) - 1, len(FIRST)] if is_trusted else [0, 0, 0])


@pytest.mark.parametrize("head", ["eagle3", "dflash"])
def test_a_head_reads_the_last_shared_token_again(head):
    model = load_target()
    engine, text = first_turn(model, drafter=TINY / head)
    assert cached(engine, model, [*text[:5], 1, 1]) == 4
    assert cached(engine, model, [*text, 4]) == len(text) - 1


@pytest.mark.parametrize("kind", ["llava", "gemma3", "qwen3_vl"])
def test_two_images_with_the_same_placeholders(kind):
    model, inputs = with_images(kind)
    media = {name: each[: len(each) // 2] for name, each in inputs.items()}
    ids, engine = media.pop("input_ids")[0].tolist(), Engine(model)
    media["suppress_tokens"] = [IMAGE]
    assert cached(engine, model, ids, **media) == 0
    longer = {
        name: torch.cat([each, each[:, -2:]], 1)
        for name, each in media.items()
        if name in PER_TOKEN
    }
    assert cached(engine, model, [*ids, IMAGE - 1, 4], **media | longer) == len(ids)
    assert cached(engine, model, ids, **media | {"pixel_values": -media["pixel_values"]}) == 0
    assert cached(engine, model, [*ids[:3], 4, *ids[4:]], **media) == 0
    assert cached(engine, model, FIRST) == 0


def fused_step(model):
    model(torch.tensor([FIRST]), labels=torch.tensor([FIRST])).loss.backward()
    torch.optim.AdamW(model.parameters(), 0.1, fused=True).step()


@pytest.mark.parametrize(
    "change",
    [
        fused_step,
        lambda model: model.model.embed_tokens.weight.data[5, 3].add_(4),
        lambda model: setattr(model.model, "norm", type(model.model.norm)(32, eps=1.0)),
        lambda model: model.model.embed_tokens.weight.data.copy_(
            model.model.embed_tokens.weight.roll(1, 0)
        ),
        lambda model: model.model.rotary_emb.inv_freq.mul_(0.25),
    ],
    ids=["an optimizer", "one number", "a module", "rows in another order", "a buffer"],
)
def test_weights_that_have_changed(change):
    model = tiny.build("llama")
    engine, text = first_turn(model)
    change(model)
    assert cached(engine, model, [*text, 4]) == 0
    assert cached(engine, model, [*text, 4]) == len(text)


def test_another_adapter():
    config = {"target_modules": ["k_proj", "v_proj"], "init_lora_weights": False}
    model = peft.get_peft_model(tiny.build("llama"), peft.LoraConfig(**config))
    model.add_adapter("other", peft.LoraConfig(**config))
    engine, text = first_turn(model.eval())
    assert cached(engine, model, [*text, 4]) == len(text) - 1
    model.set_adapter("other")
    assert cached(engine, model, [*text, 4]) == 0
    with model.disable_adapter():
        assert cached(engine, model, [*text, 4]) == 0


def test_editing_a_requests_tokens_changes_no_prefix():
    model = tiny.model("llama")
    engine = Engine(model)
    request = answer(engine, FIRST, cache_key="a", max_new_tokens=10)
    request.tokens[:] = [(each + 1) % 24 or 1 for each in request.tokens]
    assert cached(engine, model, FIRST + request.tokens) == len(FIRST)


def test_an_input_of_any_name_counts_as_media():
    model = tiny.model("llama")
    jobs = [
        read_job(model, FIRST, "a", {"labels": torch.tensor([at]), "max_new_tokens": 2}, 99)
        for at in (1, 2, 1)
    ]
    assert jobs[0].media == jobs[2].media != jobs[1].media
    assert jobs[0].media_end == len(FIRST)


def test_a_placeholder_beyond_the_embeddings_needs_its_media():
    with pytest.raises(ValueError, match="got 500"):
        Engine(families.build("llava", image_token_index=500)).add([3, 500, 4], max_new_tokens=2)
