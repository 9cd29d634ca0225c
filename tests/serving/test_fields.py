"""Each field does what OpenAI's API says, with plain decoding as the oracle."""

import json
import random

import jsonschema
import openai
import pydantic
import pytest
import torch
import transformers as hf

from tests.hf import families
from tests.serving.hosting import END, TOKENIZER, chat_model, hosted, script, tokenizer
from treespec.serving._answers import Answer
from treespec.serving._choices import common_tokens
from treespec.serving._trial_worker import json_rule
from treespec.targets._plain import PlainSteps

PLAIN, HELLO = chat_model(), [{"role": "user", "content": "hello"}]
PROMPT = TOKENIZER.apply_chat_template(HELLO, return_tensors="pt")["input_ids"]
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 0, "maximum": 99},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "maxItems": 2},
    },
    "required": ["name", "age", "tags"],
    "additionalProperties": False,
    "$defs": {"tag": {"enum": ["rød", "blue"]}},
}
AS_JSON = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
TOOLS = [
    {"type": "function", "function": {"name": "add", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "ping"}},
]
CALL = '<tool_call>{"name": "add", "arguments": {"age": 1}}</tool_call>'


@pytest.fixture(scope="module")
def host():
    with hosted(chat_model()) as found:
        yield found


def plain(seed=0, **settings):
    torch.manual_seed(seed)
    defaults = {"max_new_tokens": 20} | ({"top_k": 0} if settings.get("do_sample") else {})
    found = PLAIN.generate(PROMPT, **defaults | settings)
    return TOKENIZER.decode(found[0, PROMPT.shape[1] :], skip_special_tokens=True)


def streamed(host, **options):
    """Returns the completion that OpenAI's client assembles from the streamed chunks."""
    options = {"model": "m", "messages": HELLO, "max_tokens": 200} | options
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in host.client.chat.completions.create(**options, stream=True):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


@pytest.mark.parametrize("stream", [False, True])
def test_temperature_samples_even_if_the_model_is_greedy_by_default(host, stream):
    assert host.text(stream=stream) == host.text(temperature=0, top_p=0.5) == plain()
    found = host.text(temperature=1.5, top_p=0.9, seed=3, stream=stream)
    assert found == plain(3, do_sample=True, temperature=1.5, top_p=0.9) != plain()
    assert host.text(temperature=2) != host.text(temperature=2)


def test_the_penalties_count_the_answers_tokens(host):
    def penalise(input_ids, scores):
        answer = input_ids[0, PROMPT.shape[1] :].tolist()
        for token in set(answer):
            scores[0, token] -= 0.4 * answer.count(token) - 0.3
        return scores

    found = host.text(frequency_penalty=0.4, presence_penalty=-0.3, max_tokens=60)
    assert found == plain(logits_processor=[penalise], max_new_tokens=60)
    assert found != host.text(frequency_penalty=0.4, max_tokens=60) != host.text(max_tokens=60)


def test_logit_bias_on_both_routes(host):
    bias = {"max_tokens": 3, "logit_bias": {str(TOKENIZER.encode("!")[0]): 100}}
    text = host.client.completions.create(model="m", prompt="x", echo=True, **bias).choices[0].text
    assert (host.text(**bias), text) == ("!!!", "x!!!")


@pytest.mark.parametrize("stream", [False, True])
def test_the_text_ends_before_a_stop_string(host, stream, monkeypatch):
    script(monkeypatch, "one é twxtwo three tw")
    assert host.text(stop=["two", "zz"], stream=stream, max_tokens=50) == "one é twx"
    assert host.text(stop="twz", stream=stream, max_tokens=50) == "one é twxtwo three tw"
    answer = host.chat(stop="é", logprobs=True)
    assert (answer.choices[0].finish_reason, answer.usage.completion_tokens) == ("stop", 6)
    assert bytes(b for e in answer.choices[0].logprobs.content for b in e.bytes) == "one é".encode()


def test_a_special_token_can_be_a_stop_string(host, monkeypatch):
    script(monkeypatch, "one<|im_start|>two")
    found = host.client.completions.create(model="m", prompt="x", stop="<|im_start|>").choices[0]
    assert (found.text, found.finish_reason) == ("one", "stop")


def test_only_the_text_has_logprobs(host, monkeypatch):
    script(monkeypatch, f"<think>hm</think>Sé{CALL}")
    found = host.chat(tools=TOOLS, logprobs=True, max_tokens=200).choices[0].logprobs.content
    assert bytes(byte for each in found for byte in each.bytes) == "Sé".encode()


def test_arguments_that_are_no_json_reach_the_client(host, monkeypatch):
    script(monkeypatch, CALL.replace('{"age": 1}', '"Paris"'))
    (call,) = host.chat(tools=TOOLS, max_tokens=200).choices[0].message.tool_calls
    assert call.function.arguments == "Paris"


def test_a_character_that_is_cut_off_is_shown(host, monkeypatch):
    script(monkeypatch, "aé")
    text = host.client.completions.create(model="m", prompt="x", max_tokens=2).choices[0].text
    assert text == host.text(max_tokens=2) == "a\ufffd"


def test_streamed_choices_begin_in_order_whichever_is_first(host, monkeypatch):
    deltas, options = Answer.deltas, {"n": 3, "seed": 7, "temperature": 1.5, "max_tokens": 6}
    expected = [each.message.content.strip() for each in host.chat(**options).choices]

    async def last_first(answer):
        for delta in sorted([each async for each in deltas(answer)], key=lambda each: -each.index):
            yield delta

    monkeypatch.setattr(Answer, "deltas", last_first)
    assert [each.message.content.strip() for each in streamed(host, **options).choices] == expected


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text", "qwen3_5_text", "chains"])
def test_choices_share_one_prefill(family, monkeypatch):
    if family == "qwen3_5_text":
        model = families.build(family, vocab_size=len(TOKENIZER))
    else:
        model = chat_model("bloom" if family == "chains" else family)
    read = []
    with hosted(model, max_batch=2) as host:
        for name in "prefill", "prefill_part":
            real = getattr(PlainSteps, name)
            monkeypatch.setattr(PlainSteps, name, lambda *a, own=real: read.append(1) or own(*a))
        options = {"temperature": 1.5, "max_tokens": 12, "logit_bias": {str(END): -100}}
        answer = host.chat(n=4, seed=7, **options)
        assert len(read) == 1
        texts = [each.message.content for each in answer.choices]
        assert texts == [host.text(seed=7 + at, **options) for at in range(4)]
        assert [
            each.message.content.strip() for each in streamed(host, n=4, seed=7, **options).choices
        ] == [each.strip() for each in texts]
    assert len(set(texts)) > 2
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (PROMPT.shape[1], 48)


def test_logprobs_are_the_models_own_on_every_route(host):
    options = {"temperature": 0.7, "seed": 1}
    content = host.chat(logprobs=True, top_logprobs=3, **options).choices[0].logprobs.content
    tokens = TOKENIZER.encode("".join(each.token for each in content))
    logits = PLAIN(torch.tensor([PROMPT[0].tolist() + tokens])).logits[0, -21:-1].detach()
    for entry, token, expected in zip(content, tokens, logits.log_softmax(-1), strict=True):
        assert entry.logprob == pytest.approx(expected[token].item(), abs=1e-3)
        found = [each.logprob for each in entry.top_logprobs]
        assert found == pytest.approx(expected.topk(3).values.tolist(), abs=1e-3)
    values = [each.logprob for each in content]
    chunks = streamed(host, logprobs=True, max_tokens=20, **options).choices[0].logprobs.content
    assert [each.logprob for each in chunks] == values
    prompt = TOKENIZER.decode(PROMPT[0])
    text = host.client.completions.create(
        model="m", prompt=prompt, logprobs=0, max_tokens=20, **options
    )
    assert text.choices[0].logprobs.token_logprobs == values
    assert text.choices[0].logprobs.text_offset == [*range(len(prompt), len(prompt) + 20)]
    response = host.client.responses.create(
        model="m", input="hello", max_output_tokens=20, top_logprobs=1, extra_body=options
    )
    assert [each.logprob for each in response.output[0].content[0].logprobs] == values


@pytest.mark.parametrize("seed", [None, 1, 2, 3])
def test_json_fits_its_schema_and_equals_plain_decoding_under_the_grammar(host, seed):
    matcher = host.service.model.grammars._matcher(f"start: {json_rule(SCHEMA)}", "")

    def constrain(input_ids, scores):
        assert input_ids.shape == PROMPT.shape or matcher.consume_token(input_ids[0, -1].item())
        return scores.masked_fill(torch.tensor([*matcher.compute_logit_bias()]) == 0, -torch.inf)

    sampling = {"seed": seed, "temperature": 3.0} if seed else {}
    found = host.text(response_format=AS_JSON, max_tokens=200, stream=seed == 1, **sampling)
    jsonschema.validate(json.loads(found), SCHEMA)
    settings = {"do_sample": bool(seed), "max_new_tokens": 200, "logits_processor": [constrain]}
    assert found == plain(**settings | sampling)


class Colour(pydantic.BaseModel):
    is_dark: bool


def test_the_clients_own_parsing(host):
    options = {"model": "m", "messages": HELLO, "response_format": Colour}
    assert isinstance(
        host.client.chat.completions.parse(**options).choices[0].message.parsed, Colour
    )
    with host.client.responses.stream(model="m", input="a", text_format=Colour) as events:
        assert isinstance(events.get_final_response().output_parsed, Colour)
    assert host.text(response_format={"type": "json_object"}).startswith("{")


def test_a_schema_that_cannot_be_enforced_is_refused(host):
    loose = {"x-guidance": {"lenient": True}, "type": "array", "contains": {"const": 1}}
    for schema in (
        loose,
        {"type": "text"},
        {"$ref": "#/nowhere"},
        {"minimum": 2, "maximum": 1, "type": "integer"},
    ):
        with pytest.raises(openai.BadRequestError) as error:
            host.chat(response_format={"type": "json_schema", "json_schema": {"schema": schema}})
        assert error.value.param == "response_format"


def test_reasoning_that_the_prompt_opens_comes_before_the_json(host):
    bias = {str(TOKENIZER.convert_tokens_to_ids("</think>")): 19}
    options = {"logit_bias": bias, "temperature": 1, "seed": 0, "max_tokens": 400}
    options["extra_body"] = {"chat_template_kwargs": {"enable_thinking": True}}
    answer = host.chat(response_format=AS_JSON, **options)
    message, details = answer.choices[0].message, answer.usage.completion_tokens_details
    jsonschema.validate(json.loads(message.content), SCHEMA)
    assert details.reasoning_tokens == len(message.reasoning_content) > 0


@pytest.mark.parametrize("stream", [False, True])
def test_tool_choice(host, stream, monkeypatch):
    script(monkeypatch, f"<think>hm</think>So.\n{CALL}\n{CALL}")

    def ask(**options):
        options |= {"tools": TOOLS, "max_tokens": 200}
        choice = (streamed(host, **options) if stream else host.chat(**options)).choices[0]
        calls = [
            (c.function.name, json.loads(c.function.arguments))
            for c in choice.message.tool_calls or ()
        ]
        return choice.message, calls, choice.finish_reason

    message, calls, reason = ask()
    assert (message.reasoning_content, message.content) == ("hm", "So.")
    assert (calls, reason) == ([("add", {"age": 1})] * 2, "tool_calls")
    assert len({each.id for each in message.tool_calls}) == 2
    assert ask(parallel_tool_calls=False)[1:] == ([("add", {"age": 1})], "tool_calls")
    assert ask(tool_choice="none")[1:] == ([], "stop")
    _, [(name, arguments)], reason = ask(tool_choice="required")
    jsonschema.validate(arguments, SCHEMA if name == "add" else {"maxProperties": 0})
    for name in "add", "ping":
        _, calls, reason = ask(tool_choice={"type": "function", "function": {"name": name}})
        assert (calls[0][0], bool(calls[0][1]), reason) == (name, name == "add", "tool_calls")


def test_a_strict_tools_call_fits_its_schema(host, monkeypatch):
    good = {"name": "é", "age": 1, "tags": []}
    script(monkeypatch, CALL + CALL.replace('{"age": 1}', json.dumps(good)))
    tools = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    first, second = host.chat(tools=tools, max_tokens=200).choices[0].message.tool_calls
    jsonschema.validate(json.loads(first.function.arguments), SCHEMA)
    assert json.loads(second.function.arguments) == good


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_that_cannot_be_read_is_text(host, monkeypatch, stream):
    script(monkeypatch, "<tool_call>{oops</tool_call>")
    assert host.text(tools=TOOLS, stream=stream) == "<tool_call>{oops</tool_call>"
    assert host.text(tools=TOOLS, stream=stream, max_tokens=3) == "<tool_call>{o"
    cut = host.chat(tools=TOOLS, tool_choice="required", max_tokens=9).choices[0]
    assert (cut.message.content, cut.finish_reason) == ('{"name": ', "length")


def test_a_response_has_its_items_in_order_and_they_come_back_as_input(host, monkeypatch):
    script(monkeypatch, f"<think>hm</think>So.\n{CALL}")
    options = {
        "model": "m",
        "input": "hello",
        "tools": [{"type": "function", "name": "add", "parameters": {}}],
    }
    with host.client.responses.stream(**options) as events:
        numbers = [each.sequence_number for each in events]
        from_stream = events.get_final_response()
    assert numbers == [*range(len(numbers))]
    for response in from_stream, host.client.responses.create(**options):
        assert [each.type for each in response.output] == ["reasoning", "message", "function_call"]
        assert (response.output_text, response.output[2].arguments) == ("So.", '{"age": 1}')
    result = {"type": "function_call_output", "call_id": response.output[2].call_id, "output": "2"}
    again = host.client.responses.create(**options | {"input": [*HELLO, *response.output, result]})
    assert again.usage.input_tokens_details.cached_tokens > response.usage.input_tokens
    assert host.client.responses.create(**options, max_output_tokens=1).status == "incomplete"


def test_a_prediction_saves_passes_and_is_counted(host):
    options = {"temperature": 2, "seed": 5, "max_tokens": 100, "logit_bias": {str(END): -100}}

    def ask(**more):
        before, answer = host.metric("tokens_per_pass_count"), host.chat(**options, **more)
        return answer, host.metric("tokens_per_pass_count") - before

    first, passes = ask()
    text = first.choices[0].message.content
    second, fewer = ask(prediction={"type": "content", "content": text[:40] + "XYZ" + text[45:]})
    assert second.choices == first.choices
    assert fewer < passes / 2
    details = second.usage.completion_tokens_details
    assert (details.accepted_prediction_tokens, details.rejected_prediction_tokens) == (95, 3)


def test_common_tokens_is_the_longest_common_subsequence():
    rng = random.Random(0)
    for _ in range(200):
        first, second = (rng.choices(range(4), k=rng.randrange(12)) for _ in range(2))
        best = [0] * (len(second) + 1)
        for token in first:
            above = best.copy()
            for at, other in enumerate(second):
                best[at + 1] = max(above[at + 1], best[at], above[at] + (token == other))
        assert common_tokens(first, second) == best[-1]


@pytest.mark.filterwarnings("ignore:this call runs without treespec")
def test_a_model_that_the_engine_refuses_is_decoded_plainly(caplog):
    model = chat_model()
    model.generation_config.num_beams = 2
    with hosted(model) as host:
        assert host.text() == host.text(stream=True) == plain(num_beams=2)
        with pytest.raises(openai.BadRequestError, match="response_format needs"):
            host.chat(response_format=AS_JSON)
    assert "plainly, one at a time, as tree decoding cannot take beam search" in caplog.text


def test_an_encoder_decoder_streams_and_stops():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    torch.manual_seed(0)
    config = hf.T5Config(
        vocab_size=len(TOKENIZER), decoder_start_token_id=0, eos_token_id=None, **sizes
    )
    model = hf.T5ForConditionalGeneration(config).eval()
    bias = {"logit_bias": {str(TOKENIZER.encode("!")[0]): 100}}
    with hosted(model) as host:
        assert len([*host.chat(stream=True, **bias)]) >= 20
        assert host.text(stop="!!", max_tokens=10**6, **bias) == ""
        assert host.text(**bias) == "!" * 20


def test_a_schema_for_a_model_without_an_eos_token_names_that():
    with (
        hosted(chat_model(eos_token_id=None), tokenizer(["<|end|>"], "{{ messages }}")) as host,
        pytest.raises(openai.BadRequestError, match="for this model, as it has no EOS"),
    ):
        host.chat(response_format=AS_JSON)


def test_the_defaults_are_the_room_in_the_context_and_no_top_k():
    with hosted(chat_model(), max_length=1100) as host:
        answer = host.chat(max_tokens=None, extra_body={"ignore_eos": True})
        assert (answer.usage.total_tokens, answer.choices[0].finish_reason) == (1100, "length")
        hot = {"temperature": 50.0, "seed": 1}
        whole = plain(do_sample=True, **hot)
        assert host.text(**hot) == whole != plain(do_sample=True, top_k=50, **hot)
        host.service.model.model.generation_config.top_k = 3
        assert host.text(**hot) == plain(do_sample=True, top_k=3, **hot)
        assert host.text(**hot, extra_body={"top_k": -1}) == whole


@pytest.mark.parametrize("extra", [{"top_k": 2}, {"min_p": 0.9}, {"repetition_penalty": 1.7}])
def test_the_sampling_fields_of_other_servers(host, extra):
    found = host.text(temperature=1, seed=2, extra_body=extra)
    assert found == plain(2, do_sample=True, **extra) != plain(2, do_sample=True)


def test_ignore_eos_and_metadata(host, monkeypatch):
    script(monkeypatch, "ab")
    assert host.chat().usage.completion_tokens == 3
    answer = host.chat(extra_body={"ignore_eos": True})
    assert answer.usage.completion_tokens == 20
    assert "<|im_end|>" not in answer.choices[0].message.content
    usage = {"include_usage": True, "continuous_usage_stats": True}
    assert host.text(stream=True, stream_options=usage) == "ab"
    codex = {"tools": [{"type": "web_search"}], "extra_body": {"client_metadata": {"id": "1"}}}
    assert host.client.responses.create(model="m", input="a", **codex).output_text == "ab"
    with pytest.raises(openai.BadRequestError, match="tool_choice"):
        host.client.responses.create(model="m", input="a", tool_choice="required", **codex)
    assert host.client.models.retrieve("m").id == "m"
    with pytest.raises(openai.NotFoundError):
        host.client.models.retrieve("an/other")


def test_a_stream_that_is_cut_short_says_so(host):
    events = host.client.responses.create(model="m", input="a", max_output_tokens=2, stream=True)
    assert [*events][-1].type == "response.incomplete"


def test_a_turn_ends_at_the_tokenizers_eos_too(monkeypatch):
    script(monkeypatch, "ab")
    own = tokenizer(template="{{ messages[0].content }}")
    own.eos_token = "<|im_end|>"
    with hosted(chat_model(eos_token_id=0), own) as host:
        assert host.chat().usage.completion_tokens == 3
        answer = host.chat(response_format=AS_JSON, max_tokens=200).choices[0]
        assert answer.finish_reason == "stop"
        jsonschema.validate(json.loads(answer.message.content), SCHEMA)


def complete(host, prompt, **options):
    # The client's types have no place for the first token's null logprob, which OpenAI sends.
    answer = host.http.post("/v1/completions", json={"prompt": prompt, "max_tokens": 4} | options)
    assert answer.status_code == 200, answer.text
    return answer.json()


def test_prompts_as_lists_of_strings_or_tokens(host):
    texts, options = ["abc", "de"], {"n": 2, "seed": 1, "temperature": 2, "echo": True}
    expected = [c["text"] for each in texts for c in complete(host, each, **options)["choices"]]
    tokens = [*map(TOKENIZER.encode, texts)]
    for prompt in texts, tokens:
        answer = complete(host, prompt, **options)
        assert [(c["index"], c["text"]) for c in answer["choices"]] == [*enumerate(expected)]
        assert answer["usage"]["prompt_tokens"] == 5
    assert complete(host, tokens[0], **options)["choices"][0]["text"] == expected[0]


@pytest.mark.parametrize("family", ["qwen3", "bloom"])
def test_echo_scores_the_prompt(family):
    model, text = chat_model(family), "é" + "".join(random.Random(0).choices("abc xyz", k=300))
    ids = torch.tensor(TOKENIZER.encode(text))
    rows = model(ids[None]).logits[0, :-1].detach().log_softmax(-1)
    options = {"echo": True, "logprobs": 1, "logit_bias": {str(END): 100}, "n": 2}
    with hosted(model, shares=True) as host:
        for new in 1, 0:  # The second time, the prompt is in the cache.
            found = complete(host, text, max_tokens=new, **options)["choices"][1]
            first, *scores = found["logprobs"]["token_logprobs"]
            assert (found["text"], first, len(scores)) == (text, None, len(rows) + new)
            expected = rows.gather(1, ids[1:, None])[:, 0].tolist()
            assert scores[: len(rows)] == pytest.approx(expected, abs=1e-3)
            best = [max(each.values()) for each in found["logprobs"]["top_logprobs"][1 : len(ids)]]
            assert best == pytest.approx(rows.amax(1).tolist(), abs=1e-3)
            assert found["logprobs"]["text_offset"][2:] == [*range(1, len(text) + new)]


def test_a_completion_keeps_its_first_space():
    pieces = ["<unk>", "<s>", "</s>", "▁", "a", "b", "▁a", "▁b"]
    vocabulary = {each: at for at, each in enumerate(pieces)}
    own = hf.LlamaTokenizer(vocab=vocabulary, merges=[("▁", "a"), ("▁", "b")])
    with hosted(chat_model(eos_token_id=2), own) as host:
        assert complete(host, "a", logit_bias={"7": 100})["choices"][0]["text"] == " b b b b"


def test_a_strict_call_may_have_its_keys_in_any_order(host, monkeypatch):
    good = {"tags": [], "age": 1, "name": "a"}
    script(monkeypatch, CALL.replace('{"age": 1}', json.dumps(good)))
    tools = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    (call,) = host.chat(tools=tools, max_tokens=200).choices[0].message.tool_calls
    assert call.function.arguments == json.dumps(good)


def test_only_a_strict_schema_must_be_enforced_in_full(host):
    def ask(field, **strict):
        parameters = {"type": "object", "properties": {"v": field}}
        function = {"name": "f", "parameters": parameters} | strict
        host.chat(tools=[{"type": "function", "function": function}], tool_choice="required")

    ask({"type": "string", "format": "path"}, strict=True)
    for field in {"type": "array", "uniqueItems": True}, {"type": "string", "pattern": "(?!a)"}:
        ask(field)
        with pytest.raises(openai.BadRequestError, match="tools has a schema that cannot"):
            ask(field, strict=True)


def test_a_stop_string_is_not_found_in_the_gap_after_reasoning(host, monkeypatch):
    script(monkeypatch, "<think>\nhm\n</think>\n\nYes.\nMore.")
    assert host.text(stop="\n", max_tokens=50) == "Yes."
