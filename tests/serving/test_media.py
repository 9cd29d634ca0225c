"""Sound and video: all of it is used or it is refused, and its decoded size is limited."""

import json
import wave
from base64 import b64encode
from functools import partial
from io import BytesIO

import av
import numpy as np
import openai
import pytest
import transformers as hf

from tests.hf import tiny
from tests.serving import hosting
from tests.serving.hosting import hosted
from treespec.serving import _codecs, _transcriptions
from treespec.serving._checks import RequestError
from treespec.serving._codecs import Decoder
from treespec.serving._formats import Format
from treespec.serving._prompts import Encoder
from treespec.serving._requests import CHAT, Served, read_query

RATE = 16_000


def wav(sound, rate=RATE, channels=1):
    with wave.open(file := BytesIO(), "wb") as writer:
        writer.setparams((channels, 2, rate, 0, "NONE", ""))
        writer.writeframes((np.repeat(sound, channels) * 2**15).astype("<i2").tobytes())
    return file.getvalue()


def noise(seconds):
    return np.random.default_rng(0).integers(-64, 64, int(seconds * RATE)).astype("f") / 128


def test_sound_is_mixed_and_resampled():
    def tone(rate):
        return np.sin(np.arange(rate) / rate * 2000) / 2

    found = np.concatenate([*Decoder().sound(wav(tone(44_100), 44_100, 2), RATE)])
    assert found[50:-50] == pytest.approx(tone(RATE)[50:-50], abs=1e-3)


def test_a_sound_with_a_title_in_latin_1_is_read():
    sound = noise(1)
    tags = b"LIST\x12\0\0\0INFOINAM\x06\0\0\0" + "Café!\0".encode("latin-1")
    chunks = wav(sound)[8:].replace(b"data", tags + b"data", 1)
    data = b"RIFF" + len(chunks).to_bytes(4, "little") + chunks
    assert np.array_equal(np.concatenate([*Decoder().sound(data, RATE)]), sound)


def test_the_limits_on_sound():
    decoder = Decoder(most_seconds=3)
    assert sum(map(len, decoder.sound(wav(noise(2)), RATE))) == 2 * RATE
    with pytest.raises(ValueError, match="3 seconds of sound"):
        next(decoder.sound(wav(noise(2)), RATE))
    for data, problem in (wav(np.zeros(900), 1), "samples a second"), (b"fLaC", "read"):
        with pytest.raises(ValueError, match=problem):
            next(Decoder().sound(data, RATE))


@pytest.mark.parametrize(("limit", "frames"), [("MAX_FRAME_PIXELS", 32), ("MAX_VIDEO_PIXELS", 41)])
def test_the_limits_on_video(limit, frames, monkeypatch):
    with av.open(file := BytesIO(), "w", "mp4") as container:
        stream = container.add_stream("mpeg4", rate=10, width=32, height=16)
        for frame in [av.VideoFrame.from_ndarray(np.zeros((16, 32, 3), np.uint8))] * 40:
            frame.pts = None
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    monkeypatch.setattr(_codecs, limit, frames * 32 * 16)
    (decoder := Decoder()).check_video(file.getvalue())
    with pytest.raises(ValueError, match="pixels of video"):
        decoder.check_video(file.getvalue())


def test_a_chat_refuses_sound_that_the_processor_would_cut():
    tokenizer = hosting.tokenizer(["<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>"])
    tokenizer.pad_token = "<|audio_eos|>"
    template = "{% for p in messages[0].content %}<|AUDIO|>{% endfor %}"
    processor = hf.Qwen2AudioProcessor(
        hf.WhisperFeatureExtractor(8, chunk_length=1), tokenizer, template
    )

    def encode(seconds):
        part = {"type": "input_audio", "input_audio": b64encode(wav(noise(seconds))).decode()}
        body = json.dumps({"messages": [{"role": "user", "content": [part]}]}).encode()
        query = read_query(CHAT, body, Served("m", 99, 999, (), (), ["audio"], ()))
        return Encoder(processor, Format()).encode(query)[0]

    expected = processor.feature_extractor(noise(0.9), sampling_rate=RATE)["input_features"]
    assert encode(0.9).inputs["input_features"].numpy() == pytest.approx(np.array(expected))
    for seconds in 1.2, 3:
        with pytest.raises(RequestError, match=r"content\[0\].input_audio has . seconds"):
            encode(seconds)


def test_windows_hold_all_of_a_sound_and_end_in_its_pauses():
    sound = noise(9)
    sound[int(3.4 * RATE) : int(3.6 * RATE)] = 0
    found = [*_transcriptions.windows(np.array_split(sound, 7), 4 * RATE, RATE)]
    assert np.array_equal(np.concatenate(found), sound)
    assert 3.4 < len(found[0]) / RATE < 3.6
    assert max(map(len, found)) <= 4 * RATE


def test_a_sound_is_transcribed_whole():
    sizes = {"d_model": 16, "num_mel_bins": 8, "max_source_positions": 50, "init_std": 1.0}
    for side in "encoder", "decoder":
        sizes |= {f"{side}_layers": 2, f"{side}_attention_heads": 2}
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 23, "decoder_start_token_id": 1}
    hf.set_seed(0)
    config = hf.WhisperConfig(vocab_size=24, begin_suppress_tokens=None, **sizes, **ids)
    model = hf.WhisperForConditionalGeneration(config).eval()
    model.generation_config.max_length = 10
    processor = hf.WhisperProcessor(hf.WhisperFeatureExtractor(8, chunk_length=1), tiny.tokenizer())

    def text_of(sound):
        tokens = model.generate(**processor(sound, sampling_rate=RATE, return_tensors="pt"))
        return processor.tokenizer.decode(tokens[0])

    short, parts = (
        text_of(noise(1)),
        [*map(text_of, _transcriptions.windows([noise(2.2)], RATE, RATE))],
    )
    with hosted(model, processor) as host:
        ask = partial(host.client.audio.transcriptions.create, model="m", file=wav(noise(1)))
        assert ask().text == [*ask(stream=True)][-1].text == short != ""
        assert ask(file=wav(noise(2.2))).text.split() == parts
        assert len(parts) == 3
        with pytest.raises(openai.BadRequestError, match="prompt is not supported"):
            ask(prompt="names")
        for data in wav(np.zeros(12_000), 1), b"\xff\xfb\xda", b"#EXTM3U":
            with pytest.raises(openai.BadRequestError) as error:
                ask(file=data)
            assert error.value.param == "file"
