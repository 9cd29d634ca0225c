"""A trained head's trees and speed: ``python -m bench.heads FOLDER``, after `bench.training`."""

import argparse

import treespec.hf
from bench.end_to_end import equal_runs, print_sides
from bench.models import SMALL_MODEL, is_grounded, load_prepacked, prompts
from treespec import TreeShape
from treespec.cli._bench._measure import stock, trees

# The best 15 nodes for ranks that are right 45%, 12%, 6%, 4% and 3% of the time.
RATES = [0.45, 0.12, 0.06, 0.04, 0.03]


def sides_for(model, folder):
    alone, merged = (treespec.hf.load_drafter(folder, model, lookup=each) for each in (False, True))
    fixed = treespec.best_topology(RATES, nodes=15)
    return {
        "plain": stock(model),
        "head, a chain of 7": trees(model, drafter=alone, shape=TreeShape([1] * 7)),
        "head, a fixed tree of 15": trees(model, drafter=alone, shape=fixed),
        "head, the scored tree of 15": trees(model, drafter=alone, nodes=15),
        "lookup, the scored tree of 15": trees(model, nodes=15),
        "both, the scored tree of 15": trees(model, drafter=merged, nodes=15),
        "head": trees(model, drafter=alone),
        "lookup": trees(model),
        "both": trees(model, drafter=merged),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--tune", action="store_true", help="take the prompts for tuning")
    parser.add_argument("--tokens", type=int, default=96)
    options = parser.parse_args()

    model, tokenizer = load_prepacked(options.model)
    grounded = list(filter(is_grounded, prompts("report")))
    chosen = prompts("tune") if options.tune else prompts("chat") + grounded
    sides = sides_for(model, options.folder)
    print_sides(equal_runs(sides, [[prompt] for prompt in chosen], tokenizer, options.tokens))


if __name__ == "__main__":
    main()
