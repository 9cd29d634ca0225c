"""What the server refuses and what it lets through, with a tiny Llava run in this process."""

import json
import threading
from base64 import b64encode
from http.server import BaseHTTPRequestHandler, HTTPServer
from io import BytesIO
from types import SimpleNamespace

import openai
import pytest
import torch
import transformers as hf
from PIL import Image

from tests.hf import tiny
from tests.serving.hosting import chat_model, hosted
from treespec.engine._engine import Engine
from treespec.serving import _media

CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
PROMPTS = {
    CHAT: {"messages": [{"role": "user", "content": "abc"}], "max_tokens": 6},
    COMPLETIONS: {"prompt": "abc", "max_tokens": 6},
    RESPONSES: {"input": "abc", "max_output_tokens": 6},
}
CONTEXT = 48
TEMPLATE = """{{ greeting }}{% for m in messages %}{% for p in m.content %}\
{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}{% endfor %}"""


def png(colour, size=14, mode="RGB"):
    Image.new(mode, (size, size), colour).save(file := BytesIO(), "png")
    return file.getvalue()


def as_url(data):
    return f"data:image/png;base64,{b64encode(data).decode()}"


def image(url):
    return {"type": "image_url", "image_url": {"url": url}}


@pytest.fixture(scope="module")
def site():
    """A local site that serves a red image, redirects /to/URL to URL, and records each path."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(302 if self.path.startswith("/to/") else 200)
            self.send_header("Location", self.path.removeprefix("/to/"))
            self.end_headers()
            self.wfile.write(png("red"))

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        port = server.server_port
        hosts = {"host": f"127.0.0.1:{port}", "other_host": f"localhost:{port}"}
        yield SimpleNamespace(**hosts, asked=asked)
        server.shutdown()


@pytest.fixture(scope="module")
def server():
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    sizes = tiny.SIZES | {"vocab_size": len(tokenizer), "max_position_embeddings": CONTEXT}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    config = hf.LlavaConfig(
        text_config=hf.LlamaConfig(**sizes | {"eos_token_id": None}),
        vision_config=hf.CLIPVisionConfig(
            **vision, num_attention_heads=2, image_size=14, patch_size=7
        ),
        image_token_index=tiny.VOCABULARY,
    )
    hf.set_seed(0)
    model = hf.LlavaForConditionalGeneration(config).eval()
    pictures = hf.CLIPImageProcessorPil(size={"shortest_edge": 14}, crop_size=14)
    processor = hf.LlavaProcessor(
        pictures, tokenizer, 7, "default", TEMPLATE, num_additional_image_tokens=1
    )
    # The server accepts video and audio parts if the processor has these attributes.
    processor.video_processor = processor.audio_processor = None
    calls, hosts = [], []
    with hosted(model, processor, media_hosts=hosts) as host:
        engine = host.service.model.engine

        def read(ids, key, settings):
            kept = {k: v for k, v in settings.items() if k not in ("generator", "attention_mask")}
            calls.append((kept | {"input_ids": torch.tensor([ids])}, kept))
            return Engine.read(engine, ids, key, settings)

        engine.read = read
        yield Client(host.http, calls, hosts, processor)


class Client:
    def __init__(self, http, calls, hosts, processor):
        self.http, self.calls, self.hosts, self.processor = http, calls, hosts, processor

    def post(self, route, fields):
        body = json.dumps(PROMPTS[route] | fields)
        return self.http.post(route, content=body, headers={"content-type": "application/json"})

    def accepts(self, route=CHAT, **fields):
        """Asserts that the request succeeds, and returns the model's inputs and settings."""
        answer = self.post(route, fields)
        assert answer.status_code == 200, answer.text
        return self.calls[-1]

    def refuses(self, route=CHAT, **fields):
        """Asserts that the request is refused before the model sees it, and returns the error."""
        before, answer = len(self.calls), self.post(route, fields)
        assert (answer.status_code, len(self.calls)) == (400, before), answer.text
        error = answer.json()["error"]
        assert error["type"] == "invalid_request_error"
        return error


def user_message(*parts):
    return [{"role": "user", "content": list(parts)}]


def test_only_the_listed_routes_are_served(server):
    assert server.http.get("/docs").status_code == 404
    answer = server.http.post("/reset")
    assert (answer.status_code, answer.json()["error"]["message"]) == (404, "Not Found")
    assert server.http.get("/health").json() == {"status": "ok"}
    assert len(server.http.get("/v1/models").json()["data"]) == 1


@pytest.mark.parametrize("route", PROMPTS)
def test_a_setting_that_is_not_listed_is_named(server, route):
    for key in "drafter", "nodes", "assistant_early_exit", "num_beams", "custom_generate":
        error = server.refuses(route, generation_config=json.dumps({"top_k": 3, key: 2}))
        assert error["param"] == f"generation_config.{key}"
        assert key in error["message"]
        assert server.refuses(route, **{key: 2})["param"] == key
    assert server.refuses(route, model="another")["param"] == "model"


BAD_SETTINGS = {
    "do_sample": ["yes", 1],
    "temperature": [-1, float("nan"), float("inf"), "1", True, 10**400],
    "top_k": [-1, 1.5, 2**70, [1]],
    "top_p": [1.1, {}],
    "min_p": [2],
    "repetition_penalty": [0, 1e-60],
    "max_new_tokens": [0, 1e300],
    "min_new_tokens": [-1],
    "stop_strings": [3, [3], ["abcdefgh" * 17], ["a"] * 17],
}
BAD_FIELDS = {
    "generation_config": [{}, "[]", "{", "[" * 100_000],
    "seed": [2**64, "1"],
    "max_tokens": [0, "many"],
    "frequency_penalty": [-3],
    "n": [0, 17],
    "top_logprobs": [21, 3],
    "tool_choice": ["any", "required", {"type": "custom"}, {"type": "function", "function": 3}],
    "response_format": ["json", {"type": "xml"}, {"type": "json_schema"}, {"type": "json_object"}],
    "prediction": ["a", {"type": "content"}, {"type": "content", "content": "a" * 99}],
    "functions": [[]],
    "modalities": [["audio"]],
    "reasoning_effort": ["high"],
    "web_search_options": [{}],
    "logit_bias": [[], {"-1": 1}, {"25": 1}, {"1": "1"}, {"1": float("inf")}],
    "stream_options": [1],
    "tools": ["all", [1], [{"type": "web_search"}], [{"type": "function", "name": "f"}]],
    "chat_template_kwargs": [[]],
    "messages": [
        None,
        3,
        [],
        [3],
        [{}],
        user_message({}),
        user_message({"type": "text", "text": "\ud800"}),
    ],
}


def test_a_value_of_the_wrong_type_or_range_is_named(server):
    for key, values in BAD_SETTINGS.items():
        for value in values:
            error = server.refuses(generation_config=json.dumps({key: value}))
            assert error["param"] == f"generation_config.{key}"
    for key, values in BAD_FIELDS.items():
        for value in values:
            assert server.refuses(**{key: value})["param"].startswith(key)


@pytest.mark.parametrize(
    "settings",
    [
        {"top_k": 2**31 - 1, "top_p": 0, "min_p": 1, "min_new_tokens": 2**31 - 1},
        {"temperature": 1e-5, "repetition_penalty": 0.01, "top_k": 0},
        {"temperature": 100, "repetition_penalty": 100, "stop_strings": ["ab", "c"]},
    ],
)
@pytest.mark.filterwarnings("ignore:Unfeasible length")
def test_the_listed_settings_work_at_the_ends_of_their_ranges(server, settings):
    settings = settings | {"do_sample": True}
    found = server.accepts(generation_config=json.dumps(settings))[1]
    assert found.items() >= {k: v for k, v in settings.items() if k != "stop_strings"}.items()


def test_every_field_of_openais_is_honoured_refused_or_cannot_change_an_answer(server):
    harmless = {"user", "metadata", "store", "service_tier", "safety_identifier", "max_tool_calls"}
    kinds = {
        CHAT: openai.types.chat.completion_create_params.CompletionCreateParamsStreaming,
        COMPLETIONS: openai.types.completion_create_params.CompletionCreateParamsStreaming,
        RESPONSES: openai.types.responses.response_create_params.ResponseCreateParamsStreaming,
    }
    for route, kind in kinds.items():
        for name in kind.__annotations__:
            if name in harmless or name.startswith("prompt_cache"):
                server.accepts(route, **{name: "x"})
            else:
                assert server.refuses(route, **{name: [-7]})["param"].startswith(name)


def test_a_text_model_refuses_media_and_a_large_body():
    with hosted(chat_model()) as host:
        with pytest.raises(openai.BadRequestError, match="takes no image"):
            host.chat(user_message(image(as_url(png("red")))))
        body, headers = b" " * 50_000_000, {"content-type": "application/json"}
        for content in body, iter([body]):  # An iterator is sent with no Content-Length.
            assert host.http.post(CHAT, content=content, headers=headers).status_code == 413


def test_openais_fields_are_used_or_left_out(server):
    plain = server.accepts()[1]
    assert server.accepts(user="me", n=1, stop=[], logit_bias={}, top_p=None)[1] == plain
    assert server.accepts(logit_bias={"3": 100})[1]["sequence_bias"] == {(3,): 100.0}
    tiny_temperature = json.dumps({"do_sample": True, "temperature": 1e-40})
    assert server.accepts(generation_config=tiny_temperature)[1]["do_sample"] is False


def test_a_request_is_bounded(server):
    answer = server.post(COMPLETIONS, {"max_tokens": 10**12}).json()
    assert answer["usage"]["total_tokens"] == CONTEXT
    assert answer["choices"][0]["finish_reason"] == "length"
    assert "tokens" in server.refuses(COMPLETIONS, prompt="")["message"]
    assert "bytes of text" in server.refuses(COMPLETIONS, prompt="a" * 2**21)["message"]
    huge = image(as_url(png(0, 6000, "1")))
    assert "pixels" in server.refuses(messages=user_message(huge, huge))["message"]
    assert (
        "files" in server.refuses(messages=user_message(*[image(as_url(png(0)))] * 65))["message"]
    )
    assert server.http.post(CHAT, content=json.dumps(PROMPTS[CHAT])).status_code == 400


def test_template_keywords_set_variables_alone(server):
    for key in "chat_template", "tokenize", "processor_kwargs", "max_length", "messages", "tools":
        error = server.refuses(chat_template_kwargs={key: "d"})
        assert error["param"] == f"chat_template_kwargs.{key}"
    unused = {"enable_thinking": False, "images": as_url(png("red"))}
    inputs = server.accepts(chat_template_kwargs={"greeting": "d", **unused})[0]
    assert inputs["input_ids"].tolist() == [[3, 0, 1, 2]]
    assert "pixel_values" not in inputs


def spellings(source):
    yield image(source)
    yield {"type": "image_url", "image_url": source}
    yield {"type": "input_image", "image_url": source}
    yield {"type": "video_url", "video_url": {"url": source}}
    yield {"type": "audio_url", "audio_url": {"url": source}}
    yield {"type": "input_audio", "input_audio": source}
    yield {"type": "input_audio", "input_audio": {"data": source}}
    yield {"type": "image", "url": source}
    yield {"type": "input_file", "file_url": source}


def places(part):
    user, call = {"role": "user", "content": "a"}, {"call_id": "1"}
    yield CHAT, {"messages": user_message(part)}
    yield CHAT, {"messages": [user, {"role": "tool", "tool_call_id": "1", "content": [part]}]}
    yield RESPONSES, {"input": [part]}
    yield RESPONSES, {"input": user_message(part)}
    yield RESPONSES, {"input": [user, {"type": "function_call_output", **call, "output": [part]}]}


def test_no_path_is_read_and_no_url_is_fetched(server, site, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "abcd").write_bytes(png("red"))  # The file's name is also valid base64.
    site.asked.clear()
    for source in str(path), path.name, path.as_uri(), f"http://{site.host}/red":
        for part in spellings(source):
            for route, fields in places(part):
                assert server.refuses(route, **fields)["param"].startswith((*fields,))
    assert site.asked == []


def test_an_image_as_data_reaches_the_model_from_every_place(server):
    red, blue = (
        server.accepts(messages=user_message(image(as_url(png(c)))))[0] for c in ("red", "blue")
    )
    assert not red["pixel_values"].equal(blue["pixel_values"])
    for source in as_url(png("red")), b64encode(png("red")).decode():
        for route, fields in places({"type": "input_image", "image_url": source}):
            assert server.accepts(route, **fields)[0]["pixel_values"].equal(red["pixel_values"])
    server.refuses(messages=user_message(image(as_url(png("red")[:45]))))


def test_choices_share_an_image_that_is_encoded_once(server):
    def answer(**fields):
        messages = user_message(image(as_url(png("red"))), {"type": "text", "text": "ab"})
        found = server.post(CHAT, {"messages": messages, "temperature": 1, **fields}).json()
        return [each["message"]["content"] for each in found["choices"]]

    before = len(server.calls)
    together = answer(n=3, seed=1)
    assert len(server.calls) == before + 1
    assert together == [answer(seed=seed)[0] for seed in (1, 2, 3)]


def test_an_allowed_host_is_fetched_from_and_may_redirect_only_to_itself(
    server, site, monkeypatch, request
):
    red = server.accepts(messages=user_message(image(as_url(png("red")))))[0]["pixel_values"]
    request.addfinalizer(server.hosts.clear)
    server.hosts.append(site.host)
    for path in "red", f"to/http://{site.host}/red":
        inputs = server.accepts(messages=user_message(image(f"http://{site.host}/{path}")))[0]
        assert inputs["pixel_values"].equal(red)
    site.asked.clear()
    for host in site.other_host, f"{site.host}@{site.other_host}":
        server.refuses(messages=user_message(image(f"http://{host}/red")))
    server.hosts.append("localhost")
    away = f"/to/http://{site.other_host}/red"
    assert (
        "redirect"
        in server.refuses(messages=user_message(image(f"http://{site.host}{away}")))["message"]
    )
    assert site.asked == [away]
    server.hosts[:] = [f"{site.host.partition(':')[0]}:1"]
    assert (
        "--allow"
        in server.refuses(messages=user_message(image(f"http://{site.host}/red")))["message"]
    )
    server.hosts[:] = ["127.0.0.1"]
    monkeypatch.setattr(_media, "MAX_MEDIA_BYTES", 10)
    assert (
        "bytes"
        in server.refuses(messages=user_message(image(f"http://{site.host}/red")))["message"]
    )


def test_an_image_is_limited_at_its_size_after_the_resize(server):
    def thin(height):
        Image.new("1", (1, height)).save(file := BytesIO(), "png")
        return user_message(image(as_url(file.getvalue())))

    server.accepts(messages=thin(3000))
    error = server.refuses(messages=thin(400_000))
    assert (error["param"], "resize" in error["message"]) == (
        "messages[0].content[0].image_url",
        True,
    )


def test_a_typed_placeholder_is_text_and_a_dropped_part_is_named(server):
    parts = [{"type": "text", "text": each} for each in ("a<image>", "<ima", "ge>")]
    ids = server.accepts(messages=user_message(image(as_url(png("red"))), *parts))[0]["input_ids"]
    assert (ids == tiny.VOCABULARY).sum() == 4
    sound = {"type": "input_audio", "input_audio": {"data": b64encode(b"fLaC").decode()}}
    error = server.refuses(messages=user_message(parts[0], sound))
    assert (error["param"], "leaves" in error["message"]) == (
        "messages[0].content[1].input_audio",
        True,
    )
    playlist = {"type": "video_url", "video_url": as_url(b"#EXTM3U\nother.mp4")}
    assert "formats" in server.refuses(messages=user_message(playlist))["message"]
