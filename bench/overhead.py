"""The loop's own time in a step, at 15 nodes: ``python -m bench.overhead``.

The first figures are `generate`'s time outside a model's passes on a CPU. The others are the
host's time between a head's graphs and the target's. For those a tiny model runs on the tests'
stand-in for CUDA graphs, and the time of the replays is left out.
"""

from time import perf_counter

import pytest
import torch

from bench.models import SMALL_MODEL, encode, load, prompts
from tests.heads.oracles import TINY, load_target
from tests.hf import card, replay
from treespec.hf import Stats, generate, load_drafter


class Ticks:
    """A streamer that notes the time and the `Stats` of the first token and of the last."""

    def __init__(self, stats, read):
        self.stats, self.read, self.calls, self.marks = stats, read, 0, []

    def put(self, _):
        self.calls += 1
        if self.calls > 1:  # The first call brings the prompt.
            self.marks.append((self.stats.passes, self.read()))

    def end(self):
        pass

    def per_step(self):
        (first, began), (last, ended) = self.marks[0], self.marks[-1]
        return (ended - began) / (last - first)


def outside_the_model(model, batches, tokens):
    stats = Stats()
    ticks = Ticks(stats, lambda: stats.seconds - stats.prefill_seconds - stats.verify_seconds)
    for inputs in batches:
        options = {"nodes": 15, "max_new_tokens": tokens, "eos_token_id": None}
        generate(model, **inputs, **options, stats=stats, streamer=ticks)
    return ticks.per_step()


def random_prompts(batch):
    return {"input_ids": torch.randint(1, 64, (batch, 20), generator=torch.manual_seed(0))}


def between_graphs(batch):
    model, stats, replayed, play = load_target(), Stats(), [0.0], card.CudaGraph.replay
    drafter = load_drafter(TINY / "eagle3", model)

    def timed(graph):
        began = perf_counter()
        play(graph)
        replayed[0] += perf_counter() - began

    with pytest.MonkeyPatch.context() as patch:
        replay.install(patch)
        patch.setattr(card.CudaGraph, "replay", timed)
        for _ in range(2):  # The first call captures.
            ticks = Ticks(stats, lambda: stats.seconds - replayed[0])
            options = {"nodes": 15, "max_new_tokens": 128, "cuda_graph": True}
            generate(
                model,
                **random_prompts(batch),
                drafter=drafter,
                stats=stats,
                streamer=ticks,
                **options,
            )
    return ticks.per_step()


def main():
    model, tokenizer = load(SMALL_MODEL, "bfloat16")
    seconds = outside_the_model(model, [encode(tokenizer, [p]) for p in prompts("tune")[:8]], 64)
    print(f"| outside SmolLM2-135M, for one request | {1e6 * seconds:.0f} µs |")
    for batch in 1, 64:
        seconds = outside_the_model(load_target(), [random_prompts(batch)], 256) / batch
        print(f"| outside a tiny model, for each request of {batch} | {1e6 * seconds:.0f} µs |")
    for batch in 1, 8, 32:
        print(f"| between graphs, at batch {batch} | {1e6 * between_graphs(batch):.0f} µs |")


if __name__ == "__main__":
    main()
