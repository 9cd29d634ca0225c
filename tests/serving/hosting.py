"""Runs a server on threads of this process, with the real `openai` client and a tiny model."""

import socket
import time
from contextlib import contextmanager
from threading import Thread

import httpx2
import openai
import torch
import transformers as hf
import uvicorn
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.hf import tiny
from treespec.serving._answers import Service
from treespec.serving._app import build_app
from treespec.serving._conversations import Conversations
from treespec.serving._model import ServedModel

MARKERS = ["<|im_start|>", "<|im_end|>", "<think>", "</think>", "<tool_call>", "</tool_call>"]
TEMPLATE = """{% for t in tools or [] %}{{ t.function.name }}{% endfor %}\
{% for m in messages %}<|im_start|>{{ m.role }}{{ m.name }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}\
{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|im_end|>\
{% endfor %}<|im_start|>assistant
{% if enable_thinking %}<think>{% endif %}"""


def tokenizer(markers=MARKERS, template=TEMPLATE):
    """Returns a tokenizer with a token for each byte, and the special tokens in `markers`."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({each: at for at, each in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(markers)
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template)


TOKENIZER = tokenizer()
END = TOKENIZER.convert_tokens_to_ids("<|im_end|>")
LETTERS = TOKENIZER.encode("abcdefghijklmnop")


def chat_model(family="qwen3", **settings):
    """Returns a tiny model that favours letters, so its answers encode back to the same tokens."""
    sizes = {"vocab_size": len(TOKENIZER), "eos_token_id": END, "max_position_embeddings": 4096}
    model = tiny.build(family, **sizes | settings)
    model.lm_head.bias = torch.nn.Parameter(torch.zeros(model.config.vocab_size))
    model.lm_head.bias.data[LETTERS] = 20
    model.lm_head.bias.data[TOKENIZER.encode("<think>")] = -100
    return model


class Host:
    def __init__(self, url, service):
        self.url, self.service = url, service
        self.client = self.client_with("a")
        self.http = httpx2.Client(base_url=url, headers={"Authorization": "Bearer a"})

    def client_with(self, key):
        options = {"max_retries": 0, "timeout": 30, "_strict_response_validation": True}
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, **options)

    def chat(self, messages="hello", key=None, **options):
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        client, options = (
            self.client_with(key) if key else self.client,
            {"max_tokens": 20} | options,
        )
        return client.chat.completions.create(model="m", messages=messages, **options)

    def text(self, *messages, **options):
        answer = self.chat(*messages, **options)
        if options.get("stream"):
            return "".join(c.delta.content or "" for chunk in answer for c in chunk.choices)
        return answer.choices[0].message.content

    def metric(self, name):
        lines = (line.rpartition(" ") for line in self.http.get("/metrics").text.splitlines())
        return next((float(value) for key, _, value in lines if key == f"treespec_{name}"), 0)

    def wait_for(self, name, value):
        deadline = time.monotonic() + 20
        while self.metric(name) != value:
            assert time.monotonic() < deadline, (name, self.metric(name))
            time.sleep(0.01)


@contextmanager
def hosted(model, processor=TOKENIZER, keys=(), max_queue=128, turns=64, shares=False, **options):
    served = ServedModel(model, processor, name="m", **options)
    service = Service(served, Conversations(turns, shares_any_prefix=shares))
    server = uvicorn.Server(
        uvicorn.Config(build_app(service, keys, max_queue), log_config=None, lifespan="off")
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        threads = (
            Thread(target=server.run, args=[[listener]]),
            Thread(target=service.model_thread.run),
        )
        for thread in threads:
            thread.start()
        try:
            yield Host(f"http://127.0.0.1:{listener.getsockname()[1]}", service)
        finally:
            server.should_exit = server.force_exit = True
            service.model_thread.stop()
            for thread in threads:
                thread.join()


def script(monkeypatch, text, tokenizer=TOKENIZER):
    """Forces the model to write `text` and its EOS, as far as a request's grammar allows.

    `text` may be a function of the query.
    """
    settings = ServedModel._settings

    def scripted(own, query, length):
        tokens = [*tokenizer.encode(text(query) if callable(text) else text), END]

        def force(input_ids, scores):
            written = input_ids[0, length:].tolist()
            if written == tokens[: len(written)] != tokens:
                scores[0, tokens[len(written)]] += 1e4
            return scores

        return settings(own, query, length) | {"logits_processor": [force]}

    monkeypatch.setattr(ServedModel, "_settings", scripted)
