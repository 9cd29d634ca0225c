"""The loop's own time in a step, at 15 nodes: ``python -m bench.overhead``.

The first figures are `generate`'s time outside a real model's passes on a CPU. The others are the
host's time between a head's graphs and the target's. For those a tiny model runs on the tests'
stand-in for CUDA graphs, and the time of the replays is left out.
"""

from time import perf_counter

import pytest
import torch

from bench.models import SMALL_MODEL, encode, load, prompts
from tests.heads.oracles import TINY, load_target
from tests.hf import replay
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


def outside_the_model(model, tokenizer, batch):
    texts, stats = prompts("tune") * 3, Stats()
    ticks = Ticks(stats, lambda: stats.seconds - stats.prefill_seconds - stats.verify_seconds)
    for first in range(0, 8 if batch == 1 else 1):
        inputs = encode(tokenizer, texts[first : first + batch])
        inputs = {name: each[:, -48:] for name, each in inputs.items()}
        options = {"nodes": 15, "max_new_tokens": 64 if batch == 1 else 16, "eos_token_id": None}
        generate(model, **inputs, **options, stats=stats, streamer=ticks)
    return ticks.per_step()


def between_graphs(batch):
    model, stats, replayed, play = load_target(), Stats(), [0.0], replay.Graph.replay
    drafter = load_drafter(TINY / "eagle3", model)

    def timed(graph):
        began = perf_counter()
        play(graph)
        replayed[0] += perf_counter() - began

    ids = torch.randint(1, 64, (batch, 20), generator=torch.manual_seed(0))
    with pytest.MonkeyPatch.context() as patch:
        replay.install(patch)
        patch.setattr(replay.Graph, "replay", timed)
        for _ in range(2):  # The first call captures.
            ticks = Ticks(stats, lambda: stats.seconds - replayed[0])
            options = {"nodes": 15, "max_new_tokens": 128, "cuda_graph": True}
            generate(model, ids, drafter=drafter, stats=stats, streamer=ticks, **options)
    return ticks.per_step()


def main():
    model, tokenizer = load(SMALL_MODEL, "bfloat16")
    for batch in 1, 64:
        seconds = outside_the_model(model, tokenizer, batch) / batch
        print(f"| outside the model, for each request of {batch} | {1e6 * seconds:.0f} µs |")
    for batch in 1, 8, 32:
        print(f"| between graphs, at batch {batch} | {1e6 * between_graphs(batch):.0f} µs |")


if __name__ == "__main__":
    main()
