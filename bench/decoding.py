"""Long prompts and batches, with the prefill taken off: ``python -m bench.decoding``."""

import argparse
from pydoc_data.topics import topics

from bench.end_to_end import GROUPS, measure, plain, total, tree
from bench.models import SMALL_MODEL, load, prompts

CONTEXT, BATCH = 3000, 4


def after_a_long_text(chosen, tokenizer):
    """Open questions, each after a part of Python's manual that has nothing to do with it."""
    text = tokenizer.decode(tokenizer(topics["specialnames"][: 8 * CONTEXT]).input_ids[:CONTEXT])
    return [[p | {"text": f"{text}\n\n{p['text']}"}] for p in chosen if p["kind"] == "chat"][:4]


def grounded_batches(chosen, tokenizer):
    """Every third prompt starts a batch."""
    grounded = [prompt for prompt in chosen if prompt["kind"] in GROUPS["grounded"]]
    return [(2 * grounded)[at : at + BATCH] for at in range(0, len(grounded), 3)]


WORK = {"long": after_a_long_text, "batch": grounded_batches}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--prompts", choices=["report", "tune"], default="report")
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--work", nargs="+", choices=WORK, default=list(WORK))
    options = parser.parse_args()

    model, tokenizer = load(options.model, True)
    sides = {"plain": plain(model), "treespec": tree(model), "one row": tree(model, nodes=0)}
    for work in options.work:
        batches = WORK[work](prompts(options.prompts), tokenizer)
        records = measure(sides, batches, tokenizer, options.tokens)
        for side in list(sides)[1:]:
            decoding, whole = (
                total(records, "plain", field) / total(records, side, field)
                for field in ("decode_seconds", "seconds")
            )
            tokens, rows, passes = (total(records, side, f) for f in ("tokens", "rows", "passes"))
            print(
                f"{work}, {side}: {decoding:.2f}x plain, {whole:.2f}x with the prefill; "
                f"{tokens / passes:.2f} tokens and {rows / passes:.1f} rows a pass"
            )


if __name__ == "__main__":
    main()
