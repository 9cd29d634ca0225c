"""No request kills the server or holds up another."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import openai
import pytest

from tests.serving.hosting import chat_model, hosted
from tests.serving.test_clients import ENDLESS
from tests.serving.test_fields import AS_JSON
from treespec.serving import _app
from treespec.serving._prompts import Encoder
from treespec.serving._schemas import Schema
from treespec.serving._trials import Trials

CHOICES = [{"anyOf": [{"required": [f"a{at}"]}, {"required": [f"b{at}"]}]} for at in range(10)]
SLOW_TOOLS = [
    {"function": {"name": f"f{at}", "strict": True, "parameters": {"allOf": CHOICES}}}
    for at in range(128)
]


def as_json(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def chain_of_refs(length):
    links = {str(at): {"$ref": f"#/$defs/{at + 1}"} for at in range(length)}
    return as_json({"$defs": links | {str(length): {"type": "null"}}, "$ref": "#/$defs/0"})


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {"type": "null"}


@pytest.fixture(scope="module")
def host():
    with hosted(chat_model(max_position_embeddings=2**17), max_queue=8) as found:
        yield found


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        (chain_of_refs(10_000), "at most 262144 bytes"),
        (chain_of_refs(6_000), "too complex"),
        (as_json(nested(64)), "64 levels"),
        (as_json({"items": {"pattern": "^((a{100}){100}){100}$"}}), "cannot be enforced"),
    ],
    ids=["large", "fatal", "deep", "pattern"],
)
def test_a_hostile_schema_is_refused(host, options, problem):
    with pytest.raises(openai.BadRequestError, match=problem) as error:
        host.chat(**options)
    assert error.value.param.startswith("response_format")
    assert host.text(**chain_of_refs(50)) == "null"


def test_a_grammar_that_fails_while_it_decodes_is_a_400(host, monkeypatch):
    monkeypatch.setattr(Trials, "enforceable", lambda *_: [True])
    with pytest.raises(openai.BadRequestError, match="response_format has a schema that cannot"):
        host.chat(**as_json({"type": "string", "pattern": "^((a{100}){100}){100}$"}))


@pytest.mark.long
def test_a_slow_check_is_ended():
    assert not Trials().fits(Schema({"pattern": "^(a+)+$"}, True, ""), "a" * 99 + "!")


@pytest.mark.parametrize(
    ("stage", "name", "options"),
    [
        (Trials, "enforceable", {"tools": SLOW_TOOLS[:1]}),
        (Encoder, "encode", {"messages": "a" * 200_000}),
    ],
    ids=["schema", "prompt"],
)
def test_a_request_that_is_slow_to_prepare_holds_up_nobody(host, monkeypatch, stage, name, options):
    real, begun, go_on = getattr(stage, name), threading.Event(), threading.Event()

    def slow(*given):
        if not begun.is_set():
            begun.set()
            go_on.wait(60)
        return real(*given)

    monkeypatch.setattr(stage, name, slow)
    with ThreadPoolExecutor() as pool, ExitStack() as stack:
        stack.callback(go_on.set)
        pool.submit(host.chat, **options)
        assert begun.wait(30)
        assert host.text(response_format=AS_JSON).startswith("{")


def test_one_requests_choices_leave_slots_free(host):
    with host.chat(n=16, stream=True, **ENDLESS):
        host.wait_for("requests_running", 6)
        assert (len(host.text()), host.metric("requests_waiting")) == (20, 10)
    host.wait_for("requests_running", 0)
    host.wait_for("requests_waiting", 0)
    assert len(host.chat(n=16).choices) == 16


def test_half_sent_bodies_hold_no_place_and_limited_memory(host, monkeypatch):
    monkeypatch.setattr(_app, "FREE_BYTES", 1000)
    monkeypatch.setattr(_app, "UPLOAD_BYTES", 3000)
    head = b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 9000\r\n\r\n"
    with ExitStack() as stack:
        for size in [1] * 20 + [5000]:
            address = "127.0.0.1", int(host.url.rpartition(":")[2])
            last = stack.enter_context(socket.create_connection(address, 30))
            last.sendall(head + b" " * size)
        assert last.recv(99).startswith(b"HTTP/1.1 429")
        assert len(host.text()) == len(host.text("a" * 2000)) == 20
