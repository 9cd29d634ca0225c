"""A trained head's trees and speed: ``python -m bench.heads FOLDER``, after `bench.training`."""

import argparse

import treespec.hf
from bench.end_to_end import measure, plain, total, tree
from bench.models import SMALL_MODEL, load, prompts
from treespec import TreeShape

# The best 15 nodes for ranks that are right 45%, 12%, 6%, 4% and 3% of the time.
RATES = [0.45, 0.12, 0.06, 0.04, 0.03]


def sides_for(model, folder):
    alone, merged = (treespec.hf.load_drafter(folder, model, lookup=each) for each in (False, True))
    fixed = treespec.best_topology(RATES, nodes=15)
    return {
        "plain": plain(model),
        "head, a chain of 7": tree(model, drafter=alone, shape=TreeShape([1] * 7)),
        "head, a fixed tree of 15": tree(model, drafter=alone, shape=fixed),
        "head, the scored tree of 15": tree(model, drafter=alone, nodes=15),
        "lookup, the scored tree of 15": tree(model, nodes=15),
        "both, the scored tree of 15": tree(model, drafter=merged, nodes=15),
        "head": tree(model, drafter=alone),
        "lookup": tree(model),
        "both": tree(model, drafter=merged),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--tune", action="store_true", help="take the prompts for tuning")
    parser.add_argument("--tokens", type=int, default=96)
    options = parser.parse_args()

    model, tokenizer = load(options.model, True)
    grounded = [p for p in prompts("report") if p["kind"] != "chat"]
    chosen = prompts("tune") if options.tune else prompts("chat") + grounded
    sides = sides_for(model, options.folder)
    records = measure(sides, [[prompt] for prompt in chosen], tokenizer, options.tokens)
    groups = {"chat": ["chat"], "grounded": ["edit", "summary", "retrieval"]}
    print(f"{'tokens a pass, and speed-up':32}" + "".join(f"{name:>16}" for name in groups))
    for side in list(sides)[1:]:
        line = f"{side:32}"
        for kinds in groups.values():
            tokens, passes, own = (
                total(records, side, f, kinds) for f in ("tokens", "passes", "seconds")
            )
            line += f"{tokens / passes:9.2f}{total(records, 'plain', kinds=kinds) / own:6.2f}x"
        print(line)


if __name__ == "__main__":
    main()
