"""Five turns of an agent that reads and edits one file through tools: ``python -m bench.agent``."""

import argparse
import json
import re
import time

from bench.serving import started

MODEL = "HuggingFaceTB/SmolLM3-3B"
SOURCE = """def total(items, tax):
    # Returns the price of the items, with tax.
    cost = 0
    for item in items:
        cost += item.price * item.count
    return round(cost * (1 + tax), 2)
"""
SYSTEM = "You edit code with the tools. /no_think"
TASKS = (
    "Read cart.py.",
    "Now call write_file, with total renamed to amount.",
    "Call it again, with 0.2 as the default tax.",
    "Call it again, with amount renamed to checkout.",
    "Say in one short sentence what changed.",
)
ARGUMENTS = {"read_file": ["path"], "write_file": ["path", "text"]}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "parameters": {"type": "object", "properties": {k: {"type": "string"} for k in keys}},
        },
    }
    for name, keys in ARGUMENTS.items()
]
STOCK = """import sys
from transformers.cli.serve import Serve
Serve(sys.argv[1], device="cpu", host="127.0.0.1", port=int(sys.argv[2]))"""
# The server has no flag that turns its drafts off.
NO_DRAFTS = """import sys
from treespec.cli import main
from treespec.serving import _model
from functools import partial
_model.Engine = partial(_model.Engine, nodes=1)
sys.exit(main())"""
KEYS = ["none", *"abcde"]  # A turn with another API key misses the cache.


def calls_in(message):
    """`transformers serve` returns this model's calls as text, so the agent reads those too."""
    written = re.findall(r"<tool_call>(.*?)</tool_call>", message.content or "", re.DOTALL)
    parsed = [(each.id, each.function) for each in message.tool_calls or ()]
    return [("0", each["name"], each["arguments"]) for each in map(json.loads, written)] + [
        (name, function.name, json.loads(function.arguments)) for name, function in parsed
    ]


def work(name, server, keys=KEYS[:1] * 5):
    """Runs the five turns, and prints what they took. Returns the seconds and the edited file."""
    chat, text, used = [{"role": "system", "content": SYSTEM}], SOURCE, []
    start, prompts, cached, written = time.perf_counter(), 0, 0, 0
    for task, key in zip(TASKS, keys, strict=True):
        chat.append({"role": "user", "content": task})
        headers = {"Authorization": f"Bearer {key}"}
        answer = server.chat(chat, tools=TOOLS, max_tokens=120, extra_headers=headers)
        message, usage = answer.choices[0].message, answer.usage
        chat.append(message.model_dump(exclude_none=True))
        for call_id, tool, arguments in calls_in(message):
            text, result = arguments.get("text", text), "Done." if tool == "write_file" else text
            chat.append({"role": "tool", "tool_call_id": call_id, "content": result})
            used.append(tool)
        prompts, written = prompts + usage.prompt_tokens, written + usage.completion_tokens
        cached += getattr(usage.prompt_tokens_details, "cached_tokens", 0) or 0
    seconds = time.perf_counter() - start
    counts = f"{prompts} prompt tokens, {cached} of them cached, {written} written"
    print(f"{name}: {seconds:.1f} s; {counts}; {' '.join(used)}", flush=True)
    return seconds, text


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    model, runs = parser.parse_args().model, {}
    flags = "serve", model, "--device", "cpu", "--api-key", *KEYS, "--port"
    with started("-m", "treespec", *flags, model=model) as server:
        own, edited = work("treespec", server)
        runs["without the cache"] = work("without the cache", server, KEYS[1:])
    with started("-c", STOCK, model, model=model) as server:
        runs["transformers serve"] = work("transformers serve", server)
    with started("-c", NO_DRAFTS, *flags, model=model) as server:
        runs["without drafts"] = work("without drafts", server)
    for name, (seconds, text) in runs.items():
        which = "the same" if text == edited else "another"
        print(f"{name}: {seconds / own:.1f}x as long, with {which} file")
    print(edited)
