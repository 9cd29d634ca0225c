"""Many clients at once: their answers, their caches, their keys and the queue."""

import gc
import random
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from tests.heads.test_decoding import TINY, load_target
from tests.hf import tiny
from tests.hf.planting import plant
from tests.serving.hosting import END, chat_model, hosted, script
from tests.serving.test_fields import AS_JSON, TOOLS
from treespec.decode._request import Request
from treespec.hf import load_drafter
from treespec.serving._conversations import Conversations

ENDLESS = {"max_tokens": 10**6, "logit_bias": {str(END): -100}}
KINDS = [
    {},
    {"temperature": 1.2, "top_p": 0.9, "seed": 1},
    {"temperature": 0.8, "seed": 2, "n": 3},
    {"frequency_penalty": 0.7, "stop": ["ab", "cc"]},
    {"logprobs": True, "top_logprobs": 2, "presence_penalty": 1},
    {"response_format": AS_JSON, "max_tokens": 80},
    {"tools": TOOLS, "tool_choice": "required", "temperature": 1, "seed": 3, "max_tokens": 99},
    {"prediction": {"type": "content", "content": "abcabcdefg" * 4}},
    {"temperature": -1},
    "hangs up",
]


def visit(host, at):
    """Sends the request of client number `at`, and returns a result that can be compared."""
    kind, text = KINDS[at % len(KINDS)], "".join(random.Random(at).choices("abcd", k=5 * (at % 50)))
    if kind == "hangs up":
        with host.chat(text, stream=True, **ENDLESS) as stream:
            return next(stream).object
    try:
        choices = host.chat(text, **kind).choices
    except openai.BadRequestError as error:
        return error.param
    calls = [call.function for each in choices for call in each.message.tool_calls or ()]
    return calls, [(each.message.content, each.logprobs, each.finish_reason) for each in choices]


def test_each_of_fifty_clients_gets_what_it_gets_alone():
    with hosted(chat_model(max_position_embeddings=2**17)) as host, ThreadPoolExecutor(50) as pool:
        together = list(pool.map(visit, [host] * 50, range(50)))
        host.wait_for("requests_running", 0)
        stats = host.service.model.engine._options.stats
        assert stats.passes < host.metric("tokens_per_pass_count") / 2
        assert host.metric('answers_total{finish_reason="abort"}') == 5
        assert host.metric('errors_total{status="400"}') == 5
        assert host.metric("time_to_first_token_seconds_count") == 45
        assert together == [visit(host, at) for at in range(50)]


@pytest.mark.parametrize("count", [60, pytest.param(1000, marks=pytest.mark.long)])
def test_memory_is_flat(count):
    def after(requests):
        for at in range(requests):
            visit(host, at)
        host.wait_for("requests_running", 0)
        gc.collect()
        alive = sum(type(each) is Request for each in gc.get_objects())
        return alive, psutil.Process().memory_info().rss

    with hosted(chat_model(), turns=16) as host:
        (before, first), (alive, last) = after(max(20, count // 5)), after(count)
    assert alive <= before + 8
    assert last - first < 20 * 2**20


class Chat:
    def __init__(self, host, opening="a secret that is long enough", key="a", **options):
        self.host, self.key, self.messages, self.options = host, key, [], options
        self.first = self.say(opening)

    def say(self, text, keep=True):
        messages = [*self.messages, {"role": "user", "content": text}]
        answer = self.host.chat(messages, self.key, **self.options)
        if keep:
            self.messages = [*messages, answer.choices[-1].message]
        self.text = answer.choices[0].message.content
        return answer.usage


def cached(usage):
    return usage.prompt_tokens_details.cached_tokens


@pytest.mark.parametrize("options", [{}, {"n": 2, "temperature": 2, "seed": 1}], ids=str)
def test_the_next_turn_starts_from_the_cache(options):
    with hosted(chat_model()) as host, hosted(chat_model(), turns=0) as uncached:
        chat, other = Chat(host, **options), Chat(uncached, **options)
        last = chat.first
        for text, keep in ("more", True), ("one", False), ("another", True), ("last", True):
            usage = chat.say(text, keep)
            assert (cached(other.say(text, keep)), other.text) == (0, chat.text)
            assert last.prompt_tokens + 19 <= cached(usage) <= last.prompt_tokens + 20
            last = usage if keep else last
        assert host.metric("cached_tokens_total") > 4 * chat.first.prompt_tokens


def test_a_client_learns_nothing_of_text_that_it_does_not_know():
    with hosted(chat_model(), keys=["a", "b"]) as host:
        chat = Chat(host)
        first_turn, known = list(chat.messages), chat.first.total_tokens
        chat.say("the password is swordfish")
        wrong = {"role": "assistant", "content": "a guess"}
        guess = {"role": "user", "content": "the password is sword"}
        assert cached(host.chat([*first_turn, guess]).usage) <= known
        assert cached(host.chat([first_turn[0], wrong, guess]).usage) == 0
        assert cached(host.chat([*first_turn, guess], "b").usage) == 0
        assert cached(host.chat([*first_turn, guess], tools=TOOLS).usage) == 0
        assert cached(host.chat(first_turn[:1]).usage) == 0
        for _ in range(2):
            assert (
                cached(host.client.completions.create(model="m", prompt="abc", max_tokens=2).usage)
                == 0
            )


def test_reasoning_is_reused_only_by_a_client_that_sends_all_of_it(monkeypatch):
    script(monkeypatch, "<think>the pin is 1234</think>No.")
    ask, options = {"role": "user", "content": "a"}, {"max_tokens": 50}

    def turn(reasoning):
        return [ask, {"role": "assistant", "content": "No.", "reasoning_content": reasoning}]

    with hosted(chat_model()) as host:
        first = host.chat([ask], **options).usage
        known = turn("the pin is 1234")
        assert cached(host.chat([*known, ask], **options).usage) >= first.total_tokens - 1
        for guess in "the pin is 12", "the pin is 99":
            for chat in [*turn(guess), ask], [*turn(guess), *known, ask]:
                assert cached(host.chat(chat, max_tokens=1).usage) == first.prompt_tokens


def test_a_planted_leak_of_cached_text_is_caught(monkeypatch):
    plant(monkeypatch, Conversations.assign_cache_keys, "known *", "10**6 *")
    with pytest.raises(AssertionError):
        test_a_client_learns_nothing_of_text_that_it_does_not_know()


def test_any_prefix_can_be_shared_but_never_between_keys():
    with hosted(chat_model(), keys=["a", "b"], shares=True) as host:
        Chat(host, "a long system prompt, and one question")
        assert cached(Chat(host, "a long system prompt, and another").first) > 25
        assert cached(Chat(host, "a long system prompt, and another", "b").first) == 0


def test_a_head_drafts_for_every_choice_and_turn():
    model = load_target()
    tokenizer = tiny.tokenizer(model.config.vocab_size)
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    with hosted(model, tokenizer, drafter=load_drafter(TINY / "eagle3", model)) as host:
        chat = Chat(host, "abcdefg", n=2)
        assert cached(chat.say("hij")) > 20
        assert host.metric("tokens_per_pass_count") < host.metric("generated_tokens_total")
        with hosted(load_target(), tokenizer, turns=0) as plain:
            assert plain.text(chat.messages[:-1]) == chat.text


def test_keys():
    with hosted(chat_model(), keys=["a", "b"]) as host:
        assert host.text(key="b") == host.text()
        with pytest.raises(openai.AuthenticationError) as error:
            host.chat(key="ab")
        assert error.value.code == "invalid_api_key"
        for header in "", "a", "Bearer", "Bearer é".encode():
            headers = {"Authorization": header}
            statuses = [
                host.http.get(path, headers=headers).status_code
                for path in ("/metrics", "/v1/models", "/health")
            ]
            assert statuses == [401, 401, 200]


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_is_a_429_until_a_client_hangs_up(stream):
    model = chat_model(max_position_embeddings=2**17)
    with hosted(model, max_batch=1, max_queue=1) as host, ThreadPoolExecutor() as pool:
        first = host.chat(stream=True, **ENDLESS)
        second = pool.submit(host.text, stream=stream, timeout=1.5)
        host.wait_for("requests_waiting", 1)
        with pytest.raises(openai.RateLimitError):
            host.chat()
        assert second.exception() is not None
        host.wait_for('answers_total{finish_reason="abort"}', 1)
        host.wait_for("requests_waiting", 0)
        first.close()
        host.wait_for("requests_running", 0)
        assert len(host.text()) == 20
