"""The server, through the `openai` client: ``python -m bench.serving``."""

import argparse
import json
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from statistics import median
from urllib.request import urlopen

import openai

from bench.batches import QUESTIONS, TOPICS
from bench.models import SMALL_MODEL, is_grounded, prompts, text_of

STOCK = """import sys
from transformers.cli.serve import Serve
Serve(sys.argv[1], device="cpu", dtype=sys.argv[2], continuous_batching=True, port=int(sys.argv[3]),
      host="127.0.0.1", cb_num_blocks=64, cb_max_batch_tokens=512)"""
PERSON = {"name": "string", "age": "integer", "city": "string", "country": "string"}
PERSON |= {"job": "string", "is_married": "boolean", "children": "integer", "pet": "string"}
PERSON |= {"language": "string", "birth_year": "integer"}
SCHEMA = {
    "type": "object",
    "properties": {name: {"type": kind} for name, kind in PERSON.items()},
    "required": [*PERSON],
    "additionalProperties": False,
}
AS_JSON = {"type": "json_schema", "json_schema": {"name": "person", "schema": SCHEMA}}
PEOPLE = "a baker in Lyon", "a pilot in Nairobi", "a teacher in Osaka", "a nurse in Lima"


class Server:
    def __init__(self, port, model):
        self.url, self.model = f"http://127.0.0.1:{port}", model
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    def chat(self, messages, **options):
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        options = {"model": self.model, "messages": messages, "temperature": 0} | options
        return self.client.chat.completions.create(**options)

    def with_passes(self, *messages, **options):
        def passes():
            lines = urlopen(f"{self.url}/metrics").read().decode().splitlines()
            return next(float(e.split()[1]) for e in lines if "tokens_per_pass_count" in e)

        before = passes()
        return self.chat(*messages, **options), passes() - before

    def stream(self, text, **options):
        """Streams an answer. Returns its token count, and the seconds to first text and to end."""
        start, first = time.perf_counter(), None
        for chunk in self.chat(
            text, stream=True, stream_options={"include_usage": True}, **options
        ):
            if first is None and chunk.choices and chunk.choices[0].delta.content:
                first = time.perf_counter() - start
        return chunk.usage.completion_tokens, first, time.perf_counter() - start


@contextmanager
def started(*command, model=SMALL_MODEL):
    """Runs a server as ``python COMMAND... PORT`` on a free port, and waits until it answers."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, *command, str(port)], **quiet) as process:
        try:
            server = Server(port, model)
            while True:
                if process.poll() is not None:
                    raise RuntimeError(f"the server did not start: python {' '.join(command)}")
                with suppress(openai.APIConnectionError):
                    server.chat("Hello", max_tokens=8)
                    break
                time.sleep(0.5)
            yield server
        finally:
            process.terminate()


def ours(dtype, *flags):
    return started("-m", "treespec", "serve", SMALL_MODEL, "--dtype", dtype, *flags, "--port")


def questions(round_):
    topics = TOPICS.split()
    return [QUESTIONS[at % 4].format(topics[(2 * at + round_) % len(topics)]) for at in range(8)]


def clients(server, dtype):
    with ExitStack() as stack, ThreadPoolExecutor(8) as pool:
        sides = {
            "treespec": server,
            "lookup alone": stack.enter_context(ours(dtype, "--drafter", "lookup")),
            "a queue": stack.enter_context(ours(dtype, "--max-batch", "1")),
        }
        sides["transformers"] = stack.enter_context(started("-c", STOCK, SMALL_MODEL, dtype))
        rates, firsts = ({name: [] for name in sides} for _ in range(2))
        for round_ in range(4):  # The first round is a warm-up.
            for name, side in sides.items():
                start = time.perf_counter()
                runs = [
                    *pool.map(lambda q, own=side: own.stream(q, max_tokens=96), questions(round_))
                ]
                rates[name].append(sum(each[0] for each in runs) / (time.perf_counter() - start))
                firsts[name].append(max(each[1] for each in runs))
    for name in sides:
        rate, own = median(rates[name][1:]), median(rates["treespec"][1:])
        print(
            f"8 clients, {name}: {rate:.0f} tokens a second (treespec: {own / rate:.2f}x that); "
            f"all have a first token after {median(firsts[name][1:]):.2f} s"
        )


def second_turn(server, _):
    texts, ratios = [text_of(each) for each in prompts("report")], []
    for at in range(3):
        words = " ".join(texts[at:] + texts[:at]).split()
        chat = [{"role": "user", "content": " ".join(words[:650])}]
        answer = server.chat(chat, max_tokens=32)
        reply, question = answer.choices[0].message.content, {"role": "user", "content": "Why?"}
        # An altered reply, which the server never gave, misses the cache.
        hit, miss = (
            server.stream([*chat, {"role": "assistant", "content": own}, question], max_tokens=2)[1]
            for own in (reply, reply + "!")
        )
        ratios.append(miss / hit)
        print(f"  after {answer.usage.total_tokens} tokens: {hit:.3f} s, and {miss:.3f} s uncached")
    print(f"the first token of a second turn: {median(ratios):.1f}x as soon")


def predictions(server, _):
    """Each prediction is the answer, with a word changed, two added and two left out."""
    grounded = [each.chat for each in prompts("report") if is_grounded(each)]
    for name, asked in ("open questions", questions(0)), ("grounded prompts", grounded):
        without = with_one = 0
        for each in asked:
            answer, passes = server.with_passes(each, max_tokens=200)
            words = answer.choices[0].message.content.split(" ")
            if (n := len(words) // 4) < 10:
                continue
            edited = [*words[:n], "other", *words[n + 1 : 2 * n], "two more", *words[2 * n : 3 * n]]
            prediction = {"type": "content", "content": " ".join(edited + words[3 * n + 2 :])}
            again, fewer = server.with_passes(each, max_tokens=200, prediction=prediction)
            assert again.choices == answer.choices
            without, with_one = without + passes, with_one + fewer
        print(
            f"a prediction, {name}: {with_one:.0f} passes instead of {without:.0f}, "
            f"{without / with_one:.1f}x fewer"
        )


def grammar(server, _):
    tokens = passes = 0
    for person in PEOPLE:
        answer, own = server.with_passes(f"Describe {person} in JSON.", response_format=AS_JSON)
        assert json.loads(answer.choices[0].message.content).keys() == PERSON.keys()
        tokens, passes = tokens + answer.usage.completion_tokens, passes + own
    print(f"JSON: {passes:.0f} passes for plain decoding's {tokens}, {tokens / passes:.2f}x fewer")


def neighbours(server, _):
    """Times seven open chats while a longer eighth request runs, with and without a grammar."""
    people = {"type": "array", "items": SCHEMA, "minItems": 50}
    as_json = {"type": "json_schema", "json_schema": {"name": "people", "schema": people}}
    endless = {"logit_bias": {"2": -100}, "max_tokens": 4000, "stream": True}

    def rate(round_, **options):
        text = f"List fifty people like {PEOPLE[round_ % 4]}."
        with server.chat(text, **endless, **options), ThreadPoolExecutor(7) as pool:
            runs = pool.map(lambda each: server.stream(each, max_tokens=96), questions(round_)[:7])
            return sum(tokens / seconds for tokens, _, seconds in runs)

    ratios = [rate(at, response_format=as_json) / rate(at) for at in range(7)]
    print(f"beside a request with a grammar, the others keep {median(ratios):.2f} of their speed")


PARTS = {each.__name__: each for each in (clients, second_turn, predictions, grammar, neighbours)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}")
    parser.add_argument("--dtype", default="bfloat16")
    options = parser.parse_args()
    with ours(options.dtype) as server:
        for part in options.parts or PARTS:
            PARTS[part](server, options.dtype)
