"""All that a model writes reaches the client, in every format, streamed or not."""

import json
from functools import partial
from types import SimpleNamespace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from transformers.utils.chat_parsing import ResponseParser

from tests.serving import hosting
from tests.serving.formats import FAMILIES, tokenizer_of
from tests.serving.hosting import chat_model, hosted, script
from tests.serving.test_fields import streamed
from treespec.serving._chats import fitted
from treespec.serving._choices import Choice
from treespec.serving._formats import HARMONY, format_of
from treespec.serving._messages import MessageReader
from treespec.serving._parsing import chat_parser

PROPERTIES = {
    "code": {"type": "string"},
    "count": {"anyOf": [{"type": "boolean"}, {"type": "integer"}, {"type": "null"}]},
    "at": {"$ref": "#/$defs/When"},
    "level": {"enum": [1.5, 2.5]},
}
WHEN = {"allOf": [{"$ref": "#/$defs/When"}, {"type": "object"}]}
PARAMETERS = {"properties": PROPERTIES, "$defs": {"When": WHEN}}
TOOLS = [{"type": "function", "function": {"name": "edit-file", "parameters": PARAMETERS}}]
PIECES = [*'ab é\n"\\{}[]<>,:1', "  ", "true", "</tool_call>", "<tool_call|>", "</function>"]
PIECES += ["[TOOL_CALLS]", "<tool_call>", "<think>", "</think>"]
ARGUMENTS = st.fixed_dictionaries(
    {},
    optional={
        "code": st.lists(st.sampled_from(PIECES), max_size=8).map("".join),
        "count": st.sampled_from([1, 0, True, None]),
        "at": st.just({"day": [3, "3"]}),
        "level": st.just(1.5),
    },
)
WORDS = st.text("ab é\n", max_size=8).map(str.strip)
each_family = pytest.mark.parametrize("name", FAMILIES)


def read(tokenizer, text, cuts=(), prompt="", tools=TOOLS, stops=()):
    """Returns the reasoning, text and calls that a choice streams, if steps end at `cuts`."""
    form, tokens = (
        format_of(tokenizer.chat_template, tokenizer.response_template),
        tokenizer.encode(text),
    )
    parser = chat_parser(form, tokenizer, tokenizer.encode(prompt), tools)
    task = SimpleNamespace(request=SimpleNamespace(tokens=tokens), parser=parser)
    query = SimpleNamespace(given={}, settings={}, stops=stops, logprobs=None)
    grammars = SimpleNamespace(token_bytes=None)
    model = SimpleNamespace(ends_of=lambda _: (), grammars=grammars, added_tokens={})
    choice = Choice(0, task, query, model)
    for count in sorted({*(each % (len(tokens) + 1) for each in cuts), len(tokens)}):
        if not (whole := choice.whole).finish_reason:
            whole.extend(choice.read(count, "stop" if count == len(tokens) else None))
    return whole.reasoning, whole.text, [(c.name, c.arguments) for c in whole.calls]


@each_family
@settings(max_examples=40, deadline=None)
@given(WORDS, WORDS, st.lists(ARGUMENTS, max_size=3), st.lists(st.integers(0, 999)))
@example("", "", [{"code": "\n    a </tool_call>\n", "count": 1, "at": {"day": 3}}], [])
def test_an_answer_is_read_as_it_was_written(name, reasoning, text, calls, cuts):
    family = FAMILIES[name]
    reasoning = reasoning if family.think else ""
    written = (family.think(reasoning) if reasoning else "") + family.text(text)
    written += family.between.join(family.call("edit-file", each) for each in calls)
    expected = reasoning, text, [("edit-file", json.dumps(each)) for each in calls]
    assert read(tokenizer_of(name), written, cuts) == expected


@each_family
@settings(max_examples=40, deadline=None)
@given(st.data())
def test_a_stream_of_any_text_equals_the_whole_and_loses_no_word(name, data):
    family, tokenizer = FAMILIES[name], tokenizer_of(name)
    call = family.call("f", {"code": "x"})
    parts = st.sampled_from([*PIECES, *family.markers, call, "Z", "Z"])
    parts |= st.integers(0, len(call)).flatmap(lambda at: st.sampled_from([call[:at], call[at:]]))
    text = "".join(data.draw(st.lists(parts, max_size=10)))
    cuts, stops = (
        data.draw(st.lists(st.integers(0, 999))),
        data.draw(st.sampled_from([[], ["a\n"]])),
    )
    whole = read(tokenizer, text, stops=stops)
    assert read(tokenizer, text, cuts, stops=stops) == whole
    if not stops and name not in ("harmony", "harmony, name first"):  # There it may be a channel.
        assert str(whole).count("Z") == text.count("Z")


@each_family
def test_a_call_that_is_cut_off_or_broken_is_text(name):
    call, parse = (
        FAMILIES[name].call("f", {"code": "Zed", "count": 1}),
        partial(read, tokenizer_of(name)),
    )
    cut, broken = call[: call.index("Zed") + 3], call.replace("count", 'co\n"unt')
    for text in cut, broken:
        assert parse(text) == ("", text, [])
    assert parse(call, tools=[])[2] == []


def test_the_edges_of_tags():
    parse, call = partial(read, tokenizer_of("hermes")), FAMILIES["hermes"].call("f", {})
    for text in "Use the <think> tag.", "Use <tool_call> so.", "    x = 1\n    y = 2\n":
        assert parse(text) == parse(text, tools=[]) == ("", text, [])
    assert parse("<think>a</think>\n\n    x") == ("a", "    x", [])
    assert parse("a\n</think>\n\nb", prompt="<think>x</think><think>\n") == ("a", "b", [])
    assert parse("b", prompt="<think>\n\n</think>\n") == ("", "b", [])
    assert parse(call.removesuffix("</tool_call>")) == ("", "", [("f", "{}")])
    bad = '<tool_call>{"name": "f", "arguments": {"p": "C:\\data"}}</tool_call>'
    assert parse(bad + call) == ("", bad, [("f", "{}")])
    assert parse(f"One.\n{call}Two.") == ("", "One.\nTwo.", [("f", "{}")])


def test_llamas_call_needs_no_marker():
    parse, call = partial(read, tokenizer_of("llama")), '{"name": "edit-file", "parameters": {}}'
    assert parse(f"{call}; {call}") == ("", "", [("edit-file", "{}")] * 2)
    example = 'So:\n```\n{"name": "Bob", "parameters": {"x": 1}}\n```\nDone.'
    for text in '{"name": "Ada", "age": 3}', f'{{"example": {call}}}', example:
        assert parse(text) == ("", text, [])


@each_family
def test_keys_that_are_not_words_and_codes_that_are_not_numbers(name):
    either = {"type": ["string", "integer"]}
    properties = {"my-key": either, "$zip code": either, "text": {"type": "string"}}
    tools = [{"function": {"name": "f", "parameters": {"properties": properties}}}]
    arguments = {"my-key": 7, "$zip code": "007", "text": "{a-b: 1,c-d: 2}"}
    found = read(tokenizer_of(name), FAMILIES[name].call("f", arguments), tools=tools)
    assert found == ("", "", [("f", json.dumps(arguments))])


@each_family
def test_a_long_call_is_searched_only_now_and_then(name, monkeypatch):
    feeds, feed, arguments = [], ResponseParser.feed, {"code": 'x = g("é")\n' * 400}
    monkeypatch.setattr(ResponseParser, "feed", lambda *given: feeds.append(1) or feed(*given))
    family = FAMILIES[name]
    text = family.between.join([family.call("edit-file", arguments)] * 2)
    assert read(tokenizer_of(name), text) == ("", "", [("edit-file", json.dumps(arguments))] * 2)
    assert len(feeds) < 800


def test_another_format_is_read_by_the_tokenizers_own_template():
    tokenizer = hosting.tokenizer(["<go>", "</go>"], "{{ messages }}")
    calls = {"open": "<go>", "close": "</go>", "content": "python-call-list"}
    fields = {"thinking": {"open": "((", "close": "))"}, "tool_calls": calls, "reply": {}}
    tokenizer.response_template = {"start_anchor": "Bot:", "fields": fields}
    found = read(tokenizer, "a))b<go>[f(x=1), g()]</go><go>?</go>", prompt="((x Bot:((")
    assert found == ("a", "b<go>?</go>", [("f", '{"x": 1}'), ("g", "{}")])


@each_family
def test_a_schema_leaves_room_for_reasoning_and_for_calls(name, monkeypatch):
    family, tokenizer = FAMILIES[name], tokenizer_of(name)
    schema = {"type": "json_schema", "json_schema": {"schema": {"const": {"name": "<b>"}}}}
    thought = family.think("hm") if family.think else ""
    call = family.call("edit-file", {"count": 1})
    with hosted(chat_model("llama", vocab_size=len(tokenizer)), tokenizer) as host:
        options = {"tools": TOOLS, "response_format": schema, "max_tokens": 200}
        for text in {call, call.removeprefix("<|python_tag|>"), family.text('{"name": "<')}:
            with monkeypatch.context() as patch:
                script(patch, thought + text, tokenizer)
                both = host.chat(**options), streamed(host, **options)
            for message in (each.choices[0].message for each in both):
                assert getattr(message, "reasoning_content", "") == ("hm" if thought else "")
                calls = [each.function.arguments for each in message.tool_calls or ()]
                expected = ("", ['{"count": 1}']) if "edit" in text else ('{"name": "<b>"}', [])
                assert (message.content, calls) == expected


@pytest.mark.parametrize(("written", "content"), [("\n\nyes", "yes"), ("\n\n  a b", "  a b")])
def test_logprobs_spell_the_content_after_reasoning(written, content, monkeypatch):
    tokenizer = tokenizer_of("hermes")
    with hosted(chat_model("llama", vocab_size=len(tokenizer)), tokenizer) as host:
        script(monkeypatch, f"<think>a</think>{written}", tokenizer)
        (choice,) = host.chat(logprobs=True, max_tokens=50).choices
    assert choice.message.content == content
    assert "".join(each.token for each in choice.logprobs.content) == content


def test_a_history_may_begin_with_a_call():
    call = {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "1", "output": "done"}
    messages = MessageReader((), ()).input([call, result], "input")
    assert [each["role"] for each in messages] == ["assistant", "tool"]


def test_gpt_oss_is_shown_its_reasoning_before_a_call():
    call = {"function": {"name": "f", "arguments": "{}"}}
    turn = {"role": "assistant", "reasoning_content": "hm", "tool_calls": [call]}
    chat = MessageReader((), ()).messages([turn, turn | {"content": "So."}], "messages")
    shown = fitted(chat, [], HARMONY, lambda messages, _: str(messages))
    assert [each.get("thinking") for each in shown] == ["hm", None]
