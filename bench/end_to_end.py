"""What `treespec bench` leaves fixed, varied: ``python -m bench.end_to_end``."""

import argparse

from bench.models import MODEL, is_grounded, load, prompts
from treespec import TreeShape, drafters
from treespec.cli._bench._measure import measure, stock, trees
from treespec.cli._bench._report import OURS, PLAIN, rivals, speedup, tokens_per_pass

LOOKUP_SETTINGS = [(2, 2), (5, 2), (8, 2), (8, 3), (11, 3)]  # tokens, longest n-gram


def sides_for(model, unpacked):
    lookups = {
        f"lookup {tokens}/{ngram}": stock(
            model, prompt_lookup_num_tokens=tokens, max_matching_ngram_size=ngram
        )
        for tokens, ngram in LOOKUP_SETTINGS
    }
    return {
        PLAIN: stock(model),
        OURS: trees(model),
        **lookups,
        "treespec, kept drafter": trees(model, drafter=drafters.Merged()),
        "tree of 8 nodes": trees(model, nodes=8),
        "chain of 8 nodes": trees(model, shape=TreeShape([1] * 8, max_nodes=8)),
        "plain, stock weights": stock(unpacked),
        "treespec, stock weights": trees(unpacked),
    }


def equal_runs(*arguments):
    """`measure`'s runs, which must all give plain decoding's text."""
    runs = measure(*arguments)
    if wrong := next((run for run in runs if not run.equal), None):
        raise SystemExit(f"{wrong.side} gave another text for {wrong.prompt}")
    return runs


def print_sides(runs):
    grounded = [run for run in runs if is_grounded(run)]
    groups = {"chat": [run for run in runs if not is_grounded(run)], "grounded": grounded}
    groups = {name: own for name, own in (groups | {"all": runs}).items() if own}
    print(f"{'tokens a pass, and speed-up':32}" + "".join(f"{name:>16}" for name in groups))
    for side in rivals(runs):
        cells = (
            f"{tokens_per_pass(g, side):9.2f}{speedup(g, side):6.2f}x" for g in groups.values()
        )
        print(f"{side:32}{''.join(cells)}")


def print_shares(runs):
    shares = {
        part: sum(run.stats[f"{part}_seconds"] for run in runs if run.side == OURS)
        for part in ("verify", "draft", "choose", "bookkeeping")
    }
    step = sum(shares.values())
    print("A step:", ", ".join(f"{part} {time / step:.2%}" for part, time in shares.items()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--prompts", choices=["report", "tune"], default="report")
    parser.add_argument("--every", type=int, default=1, help="take every n-th prompt")
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--sides", nargs="+", help="run only these beside plain and treespec")
    options = parser.parse_args()

    (model, tokenizer), (unpacked, _) = load(options.model, True), load(options.model, False)
    chosen, sides = prompts(options.prompts)[:: options.every], sides_for(model, unpacked)
    if options.sides:
        sides = {name: sides[name] for name in (PLAIN, OURS, *options.sides)}
    runs = equal_runs(sides, [[prompt] for prompt in chosen], tokenizer, options.tokens)
    print_sides(runs)
    print_shares(runs)


if __name__ == "__main__":
    main()
