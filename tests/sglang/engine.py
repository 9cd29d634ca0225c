"""Runs the job in the folder $JOB on SGLang. Its processes each import this module."""

import asyncio
import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

from tests.sglang import kernels, missing
from treespec import Topology
from treespec.core._topology import in_choice_order
from treespec.drafters import Draft
from treespec.integrations._drafting import EngineDrafting
from treespec.speculation import _planner

FOLDER = Path(os.environ["JOB"])
JOB = json.loads((FOLDER / "job.json").read_text())
SETTINGS = {
    "device": "cpu",
    "dtype": "float32",
    "attention_backend": "torch_native",
    "grammar_backend": "none",
    "host": "127.0.0.1",
    "context_length": 2048,
    "max_total_tokens": 16384,
    "max_running_requests": 8,
}


class Decoys:
    """A drafter that knows the answer. Each of its three true tokens follows two wrong siblings."""

    def __init__(self, text):
        whole = next(each for each in JOB["truths"] if each[: len(text)] == text)
        self.ahead = whole[len(text) - 1 :]

    def propose(self, nodes):
        tokens, parents = self.ahead[:1], [0]
        for token in self.ahead[1:4]:
            parents += [len(tokens) - 1] * 3
            tokens += [token ^ 1, token ^ 2, token]
        return Draft(tokens, parents)

    def update(self, tree, accepted, *_):
        self.ahead = self.ahead[accepted.counts :]


def watch(owner, method, describe):
    """Logs each call, in a file for each process."""
    original = getattr(owner, method)

    def watched(self, *arguments, **options):
        result = original(self, *arguments, **options)
        with open(FOLDER / f"{os.getpid()}.events", "a") as log:
            print(json.dumps([method, describe(self, result, *arguments)]), file=log)
        return result

    setattr(owner, method, watched)


def held(worker):
    return sorted(request.rid for request in worker.drafting.requests)


def describe_step(worker, result, batch):
    rids = sorted(request.rid for request in batch.reqs)
    return {"running": rids, "held": held(worker), "trees": [each.tolist() for each in result]}


def fix_the_tree(shape):
    from treespec.integrations._pooled_head import PooledHead

    open_head, project = PooledHead.open, PooledHead._project
    PooledHead.open = lambda head, slots, _: open_head(head, slots, shape)
    if JOB.get("shifted"):  # the planted bug
        PooledHead._project = lambda head, states: project(head, states.roll(1, 0))


def prepare():
    missing.install()
    kernels.install()
    import sglang

    from treespec.integrations.sglang._worker import Worker

    sglang.__version__ = JOB.get("release", sglang.__version__)
    kernels.attend_through_trees(JOB.get("causal", False))
    watch(Worker, "_prepare_draft_tokens", describe_step)
    watch(Worker, "note_request_finished", lambda worker, _: held(worker))
    if not JOB.get("timed"):  # Then a head costs nothing, and always drafts.
        _planner.perf_counter = lambda: 0.0
    if "truths" in JOB:
        EngineDrafting.new_lookup = lambda _: SimpleNamespace(start=Decoys)
    if "shape" in JOB:
        fix_the_tree(in_choice_order(Topology.from_choices(JOB["shape"])))
    if JOB.get("head_alone") or "shape" in JOB:
        EngineDrafting.new_lookup = lambda _: None
    return sglang


async def aborted(engine, prompt):
    options = {"temperature": 0, "max_new_tokens": 600, "ignore_eos": True}
    stream = await engine.async_generate(
        input_ids=prompt, sampling_params=options, rid="aborted", stream=True
    )
    async for part in stream:
        if len(part["output_ids"]) > 4:
            engine.tokenizer_manager.abort_request("aborted")
    return part


def main():
    engine = sglang.Engine(**SETTINGS | JOB["settings"])
    try:
        options = {"temperature": 0, "max_new_tokens": JOB["tokens"]}
        results = {"settings": engine.get_server_info()}
        results["answers"] = engine.generate(
            input_ids=JOB["prompts"], sampling_params=options, return_logprob=True
        )
        # Continue the same texts, so that the radix cache holds their first answers.
        if JOB.get("again"):
            pairs = zip(JOB["prompts"], results["answers"], strict=True)
            longer = [prompt + answer["output_ids"][: JOB["again"]] for prompt, answer in pairs]
            options["max_new_tokens"] -= JOB["again"]
            results["again"] = engine.generate(input_ids=longer, sampling_params=options)
        if JOB.get("abort"):
            results["aborted"] = engine.loop.run_until_complete(
                asyncio.wait_for(aborted(engine, JOB["prompts"][0]), 120)
            )
        (FOLDER / "results.json").write_text(json.dumps(results, default=str))
    finally:
        engine.shutdown()


def serve(command):
    """Runs the command from docs/serving.md, with the settings that a CPU needs."""
    from sglang.cli.main import main as command_line

    settings = SETTINGS | JOB["settings"]
    sys.argv = command + [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    command_line()


sglang = prepare()
if __name__ == "__main__":
    serve(JOB["command"]) if "command" in JOB else main()
