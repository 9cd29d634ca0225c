"""A 32-row step of a random model of Qwen3-8B's size: ``python -m bench.gpu_model``.

The baseline is a one-token step of `generate` with a static cache, which transformers compiles and
replays as a CUDA graph. Both are the median time between two tokens, so they leave out the prefill
and the captures. No draft is accepted, and the host's work between steps counts. Whole calls are
timed too: a call's set-up is what it takes beyond its prefill and its steps at that median.
"""

from time import perf_counter

import numpy as np
import torch

import treespec.hf
from bench.random_models import SIZES, Wrong, random_model, random_prompt
from treespec.cli._bench._measure import TokenTimes
from treespec.cli._doctor import print_row

ROWS, GOAL = 32, 1.15
BASELINE, OURS = "one row, compiled", f"{ROWS} rows"


def time_calls(model, context, new_tokens=128):
    """For each side, the seconds of a step, the first call, the second call, and its set-up."""
    prompt = random_prompt(model, context)
    tree = {"drafter": Wrong(), "nodes": ROWS - 1}
    sides = {
        BASELINE: (type(model).generate, {"cache_implementation": "static"}),
        OURS: (treespec.hf.generate, tree),
        f"{OURS} without graphs": (treespec.hf.generate, tree | {"cuda_graph": False}),
    }
    seconds = {}
    for name, (decode, options) in sides.items():
        calls = []
        for _ in range(2):
            streamer, start = TokenTimes(), perf_counter()
            decode(model, prompt, max_new_tokens=new_tokens, streamer=streamer, **options).cpu()
            calls.append(perf_counter() - start)
        step = float(np.median(np.diff(streamer.times[1:])))
        start = perf_counter()
        with torch.no_grad():
            model(prompt, logits_to_keep=1).logits.cpu()
        prefill = perf_counter() - start
        seconds[name] = step, *calls, calls[1] - prefill - (new_tokens - 1) * step
    return seconds


def main():
    model = random_model(SIZES["Qwen3-8B"], "cuda", torch.bfloat16)
    for context in (512, 8192):
        seconds = time_calls(model, context)
        for name, (step, first, second, set_up) in seconds.items():
            ratio = step / seconds[BASELINE][0]
            goal = f" (goal {GOAL}x: {'met' if ratio <= GOAL else 'MISSED'})" * (name == OURS)
            print_row(
                f"Qwen3-8B after {context} tokens, {name}",
                f"{step * 1e3:.2f} ms a step, {ratio:.2f}x{goal}; calls of {first:.2f} s and "
                f"{second:.2f} s, the second with {set_up * 1e3:.0f} ms of set-up",
            )


if __name__ == "__main__":
    main()
