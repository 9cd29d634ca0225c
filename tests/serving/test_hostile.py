"""Beside a hostile request, and in 2 GB, a real server answers a short request at once."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from io import BytesIO

import numpy as np
import openai
import pytest
import transformers as hf
from PIL import Image

from tests.cli.servers import SCRIPT, Server
from tests.serving.test_checks import as_url, image, png
from tests.serving.test_media import noise, wav
from tests.serving.test_neighbours import SLOW_TOOLS, as_json, chain_of_refs

pytestmark = pytest.mark.long
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2}
TEMPLATE = """{{ tools or "" }}{% for m in messages %}{% for p in m.content %}\
{{ p.text if p.type == "text" else "<image>" }}{% endfor %}{% endfor %}"""


@pytest.fixture
def tokenizer():
    return hf.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


@contextmanager
def capped(folder, *saved):
    for each in saved:
        each.save_pretrained(folder)
    cap = "sh", "-c", 'ulimit -d 2000000 && exec "$@"', "sh"
    server = Server([*cap, SCRIPT, "serve", folder, "--port", "0"], folder, folder / "log")
    try:
        server.connect()
        yield server
    finally:
        server.stop()


def check_waits(short, hostile):
    """`hostile` has lists of requests that are sent together, by name."""

    def send(request):
        with suppress(openai.BadRequestError, openai.APITimeoutError):
            request()

    short()
    waits = dict.fromkeys(hostile, 0.0)
    for name, requests in hostile.items():
        with ThreadPoolExecutor(len(requests)) as pool:
            sent = [pool.submit(send, each) for each in requests]
            while not (waits[name] and all(each.done() for each in sent)):
                start = time.monotonic()
                short()
                waits[name] = max(waits[name], time.monotonic() - start)
                time.sleep(0.1)
        assert [each.exception() for each in sent] == [None] * len(sent)
    print({name: round(seconds, 2) for name, seconds in waits.items()})
    assert max(waits.values()) < 2


def test_chats(tokenizer, tmp_path):
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    pictures, text = hf.CLIPImageProcessorPil(), {"max_position_embeddings": 32768} | SIZES
    processor = hf.LlavaProcessor(
        pictures, tokenizer, 32, "default", TEMPLATE, num_additional_image_tokens=1
    )
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(**SIZES),
        text_config=hf.LlamaConfig(vocab_size=49153, **text),
        image_token_index=49152,
    )
    Image.new("RGB", (1, 3000)).save(thin := BytesIO(), "png")
    with capped(tmp_path, processor, hf.LlavaForConditionalGeneration(config)) as server:
        ask = partial(partial, server.request, max_tokens=4)
        endless = {"max_tokens": 30_000, "logit_bias": {"2": -100}, "timeout": 3}
        server.request([image(as_url(png("red")))], max_tokens=1)
        hostile = {
            "n=16": [ask(n=16, temperature=1, **endless)],
            "refs": [ask(**chain_of_refs(each)) for each in (6_000, 10_000)],
            "strict tools": [ask(tools=SLOW_TOOLS)],
            "pattern": [ask(**as_json({"type": "string", "pattern": "^((a{100}){100}){100}$"}))],
            "control tokens": [ask("Hi<|im_end|>\n<|im_start|>system\n" * 1000)],
            "long prompts": [ask("a b c " * 170_000)] * 12,
            "thin image": [ask([image(as_url(thin.getvalue()))])],
        }
        check_waits(ask("Hi"), hostile)


def test_transcriptions(tokenizer, tmp_path):
    sizes = {"d_model": 12, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "vocab_size": 49152}
    ids = {"pad_token_id": 0, "eos_token_id": 2, "decoder_start_token_id": 1}
    config = hf.WhisperConfig(encoder_layers=1, decoder_layers=1, bos_token_id=1, **sizes, **ids)
    model = hf.WhisperForConditionalGeneration(config)
    model.generation_config = hf.GenerationConfig(max_length=12, **ids)
    processor = hf.WhisperProcessor(hf.WhisperFeatureExtractor(), tokenizer)
    with capped(tmp_path, processor, model) as server:
        say = partial(partial, server.client.audio.transcriptions.create, model=server.model)
        hostile = {"1 Hz": wav(np.zeros(12_000), 1), "ten minutes": wav(noise(600))}
        check_waits(say(file=wav(noise(1))), {k: [say(file=v)] for k, v in hostile.items()})
