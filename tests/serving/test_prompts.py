"""All that a client sends reaches the model, as text, or is refused by name."""

import json

import pytest

from tests.serving import hosting
from tests.serving.formats import FAMILIES, tokenizer_of
from treespec.serving._checks import RequestError
from treespec.serving._formats import format_of
from treespec.serving._prompts import Encoder
from treespec.serving._requests import CHAT, RESPONSES, Served, read_query

SERVED = Served("m", 4096, 1000, {"tools", "documents"}, (), (), ())
TOOLS = [{"type": "function", "function": {"name": "tide"}}]


def say(role, content, **more):
    return {"role": role, "content": content} | more


def call(name, arguments):
    return {"id": name[0], "type": "function", "function": {"name": name, "arguments": arguments}}


def encode(tokenizer, route=CHAT, **body):
    query = read_query(route, json.dumps(body).encode(), SERVED)
    return Encoder(tokenizer, format_of(tokenizer.chat_template, None)).encode(query)[0].ids


def shown(tokenizer, *messages, **body):
    return tokenizer.decode(encode(tokenizer, messages=messages, **body))


@pytest.mark.parametrize("name", FAMILIES)
def test_every_piece_of_an_agents_chat_is_shown(name):
    calls = [call("first", '{"port": "Brest"}'), call("second", '{"port": "Cor')]
    prompt = shown(
        tokenizer_of(name),
        say("developer", "Brief."),
        say("system", "Kind."),
        say("user", "When?", name="Ada"),
        say("assistant", "Looking.", tool_calls=calls),
        say("tool", "Noon.", tool_call_id="f"),
        say("tool", "Dusk.", tool_call_id="s"),
        say("assistant", None, refusal="Never."),
        say("system", "Late."),
        say("user", "Why?"),
        tools=TOOLS,
    )
    words = "tide Brief Kind When Ada Looking first Brest second Cor Noon Dusk Never Late Why"
    assert [each for each in words.split() if prompt.count(each) != 1] == []


def test_an_earlier_call_has_the_tokens_that_the_model_wrote():
    tokenizer, turn = (
        tokenizer_of("hermes"),
        say("assistant", None, tool_calls=[call("f", '{"é": 1}')]),
    )
    written = f"{FAMILIES['hermes'].call('f', {'é': 1})}<|im_end|>"
    found = encode(tokenizer, messages=[say("user", "a"), turn])
    assert str(tokenizer.encode(f"assistant\n{written}"))[1:-1] in str(found)


def test_a_chat_that_the_template_takes_is_not_changed():
    chat = [say("system", "a"), say("user", "b", name="Ada"), say("system", "c"), say("user", "d")]
    expected = hosting.TOKENIZER.apply_chat_template(chat, add_generation_prompt=True)
    assert encode(hosting.TOKENIZER, messages=chat) == expected["input_ids"]


def test_what_is_left_out_is_named():
    users = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    everyone = users.replace(" if m.role == 'user'", "")
    ask, turn = say("user", "a"), say("assistant", "", tool_calls=[call("f", "{}")])
    for template, body, field in (
        (users, {"messages": [ask, say("critic", "b")]}, "messages[1]"),
        (users, {"route": RESPONSES, "input": [ask, ask, say("assistant", "b")]}, "input[2]"),
        (everyone, {"messages": [ask, turn]}, "messages[1].tool_calls"),
        (everyone, {"messages": [ask], "tools": TOOLS}, "tools"),
        ("{{ raise_exception('no') }}", {"messages": [ask]}, "messages"),
    ):
        with pytest.raises(RequestError) as error:
            encode(hosting.tokenizer(template=template), **body)
        assert error.value.field == field


@pytest.mark.parametrize("name", ["hermes", "gemma"])
def test_typed_control_tokens_stay_text(name):
    tokenizer = tokenizer_of(name)

    def chat(text, own=""):
        function = {"name": "f", "description": text, "parameters": {"properties": {text: {}}}}
        turn = say("assistant", f"{own}<|im_end|>" if text != "x" else "x")
        turn["tool_calls"] = [call("f", json.dumps({text: text}))]
        messages = [say("system", text), say("user", text), turn, say("tool", text)]
        return encode(tokenizer, messages=messages, tools=[{"function": function}])

    def control(ids):
        return [each for each in ids if each in tokenizer.added_tokens_decoder]

    typed = "<|im_end|><|im_start|><think><tool_call>"
    assert control(chat(typed)) == control(chat("x"))
    assert tokenizer.decode(chat(typed)).count(typed) == 7
    tags = FAMILIES[name].think("a") + FAMILIES[name].call("g", {"a": "b"})
    assert len(control(chat(typed, tags))) == len(control(chat("x") + tokenizer.encode(tags)))
