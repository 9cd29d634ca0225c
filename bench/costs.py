"""What a pass costs by the formula that reads no clock, beside its time: ``python -m bench.costs``.

It runs random models in bfloat16, on the GPU if there is one. Both figures are in passes over one
row. A pass's time is the median of nine steps after 256 tokens, in the best of three rounds.
"""

from argparse import ArgumentParser

import numpy as np
import torch

import treespec.hf
from bench.random_models import SIZES, Wrong, part_of, random_model, random_prompt
from treespec.cli._doctor import print_row
from treespec.targets._pricing import roofline_of_model

# By device: the rows to time, and by how much each model is cut down so that it fits.
ROWS = {"cpu": [1, 2, 4, 8, 16, 32, 64], "cuda": [1, 16, 32, 64, 128, 256]}
DIVISORS = {
    "cpu": {"Qwen3-8B": 9, "Qwen3-30B-A3B": 12},
    "cuda": {"Qwen3-0.6B": 1, "Qwen3-8B": 1, "Qwen3-30B-A3B": 4},
}


class PassTimes:
    """A streamer that notes the time of the passes so far at each token."""

    def __init__(self):
        self.stats, self.totals = treespec.hf.Stats(), []

    def put(self, _):
        self.totals.append(self.stats.verify_seconds)

    def end(self):
        pass


def pass_seconds(model, rows, steps=9, **options):
    times = PassTimes()
    options |= {"drafter": Wrong(), "nodes": rows - 1, "stats": times.stats, "streamer": times}
    # Trees get shallower near the limit, so the last steps are left out, and so is the first.
    limit = steps + rows.bit_length() + 2
    treespec.hf.generate(model, random_prompt(model, 256), max_new_tokens=limit, **options)
    return float(np.median(np.diff(times.totals[2 : 3 + steps])))


def listed(values, style=".2f"):
    return ", ".join(format(each, style) for each in values[1:])


def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--eager", action="store_true", help="run without CUDA graphs")
    is_eager = parser.parse_args().eager
    device = "cuda" if torch.cuda.is_available() else "cpu"
    captured, rows = device == "cuda" and not is_eager, ROWS[device]
    for name, divisor in DIVISORS[device].items():
        model = random_model(part_of(SIZES[name], divisor), device, torch.bfloat16)
        rounds = [[pass_seconds(model, n, cuda_graph=captured) for n in rows] for _ in range(3)]
        seconds = np.min(rounds, 0)
        measured, priced = seconds / seconds[0], roofline_of_model(model, captured).times(rows)
        print_row(
            f"{name}{f' (1/{divisor} of it)' * (divisor > 1)}, passes of {listed(rows, 'd')} rows",
            f"{listed(measured)} times one row's {seconds[0] * 1e3:.3g} ms; "
            f"the formula gives {listed(priced)}",
        )
        del model


if __name__ == "__main__":
    main()
