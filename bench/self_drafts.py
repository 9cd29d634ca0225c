"""A model that drafts for itself, against `nodes=0`: ``python -m bench.self_drafts MODEL``."""

import argparse
from time import perf_counter

import treespec.hf
from bench.end_to_end import llama_cpp, print_shares, print_sides
from bench.models import MODEL, is_grounded, load, prompts
from bench.questions import open_questions
from treespec.cli._bench._measure import measure, treespec_side
from treespec.cli._bench._report import OURS, PLAIN
from treespec.targets._shortcuts import Shortcuts
from treespec.targets.cpu._copy import FourBitCopy


def as_it_loads(side):
    """Leaves sampling to the model's own `generation_config`."""
    kept = "streamer", "max_new_tokens"
    return lambda *given, **options: side(*given, **{k: options[k] for k in kept if k in options})


def print_making(model, runs):
    plain = [run.stats for run in runs if run.side == PLAIN]
    one_pass = sum(s["verify_seconds"] for s in plain) / sum(s["passes"] - 1 for s in plain)
    whole, began = Shortcuts(model).cpu_model, perf_counter()
    share = FourBitCopy(whole).nbytes / sum(each.nbytes for each in model.parameters())
    passes = (perf_counter() - began) / one_pass
    print(f"The copy takes {share:.3f} of the model's size, and {passes:.1f} passes to make.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", nargs="?", default=MODEL)
    add("--questions", help="Spec-Bench's file, for open chat (default: the tuning prompts)")
    add("--each", type=int, default=1, help="how many questions to take from each open category")
    add("--grounded", type=int, default=0, metavar="N", help="add every N-th grounded prompt")
    add("--tokens", type=int, default=96)
    add("--sampled", action="store_true", help="sample as the model's own settings say")
    add("--lookup", action="store_true", help='time drafter="lookup" too')
    add("--gguf", nargs="+", default=[], help="GGUF files of the model, to time llama.cpp too")
    options = parser.parse_args()

    model, tokenizer = load(options.model)
    sides = {PLAIN: treespec_side(model, nodes=0), OURS: treespec_side(model)}
    sides |= {"lookup": treespec_side(model, drafter="lookup")} if options.lookup else {}
    if options.sampled:
        sides = {name: as_it_loads(side) for name, side in sides.items()}
    for path in options.gguf:
        sides[f"llama.cpp, {path.rpartition('-')[2]}"] = llama_cpp(path, tokenizer.eos_token_id)
    chosen = [each for each in prompts("tune") if not is_grounded(each)][: 5 * options.each]
    if options.questions:
        chosen = open_questions(options.questions, options.each)
    if options.grounded:
        chosen += [*filter(is_grounded, prompts("report"))][:: options.grounded]
    # The copy is made once for a model, and is timed apart.
    treespec.hf.generate(
        model, **tokenizer("Hi", return_tensors="pt"), max_new_tokens=3, drafter="self"
    )
    runs = measure(sides, [[each] for each in chosen], tokenizer, options.tokens)
    print('"Plain" is treespec with nodes=0.')
    print_sides(runs)
    print_shares(runs)
    print_making(model, runs)


if __name__ == "__main__":
    main()
