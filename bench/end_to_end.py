"""Whole `generate` calls on a real model, prefill included: ``python -m bench.end_to_end``.

Every side decodes each prompt in turn, in an order that rotates, and must give the same text.
"""

import argparse
import json
from dataclasses import asdict
from pathlib import Path
from time import perf_counter

import torch
from tqdm import tqdm

import treespec.hf
from bench.models import MODEL, TokenTimes, encode, load, prompts
from treespec import TreeShape, drafters

LOOKUP_SETTINGS = [(2, 2), (5, 2), (8, 2), (8, 3), (11, 3)]  # tokens, longest n-gram
KINDS = ["edit", "summary", "retrieval", "chat"]
GROUPS = {**{kind: [kind] for kind in KINDS}, "grounded": KINDS[:3], "all": KINDS}


def plain(model, **options):
    return lambda stats, **inputs: model.generate(**inputs, **options)


def tree(model, **options):
    return lambda **inputs: treespec.hf.generate(model, **inputs, **options)


def single_sides(model, stock):
    lookups = {
        f"lookup {tokens}/{ngram}": plain(
            model, prompt_lookup_num_tokens=tokens, max_matching_ngram_size=ngram
        )
        for tokens, ngram in LOOKUP_SETTINGS
    }
    return {
        "plain": plain(model),
        "treespec": tree(model),
        **lookups,
        "treespec, kept drafter": tree(model, drafter=drafters.Merged()),
        "tree of 8 nodes": tree(model, nodes=8),
        "chain of 8 nodes": tree(model, shape=TreeShape([1] * 8, max_nodes=8)),
        "plain, stock weights": plain(stock),
        "treespec, stock weights": tree(stock),
    }


def measure(sides, batches, tokenizer, new_tokens):
    """One record for each side and batch."""
    warm_up = encode(tokenizer, prompts("tune")[: len(batches[0])])
    for side in tqdm(sides.values(), "warming up"):
        side(**warm_up, max_new_tokens=24, do_sample=False, stats=None)
    records, names = [], list(sides)
    progress = tqdm(total=len(batches) * len(sides), desc="measuring")
    for turn, batch in enumerate(batches):
        inputs, texts = encode(tokenizer, batch), []
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            stats, streamer, start = treespec.hf.Stats(), TokenTimes(), perf_counter()
            options = {"max_new_tokens": new_tokens, "do_sample": False, "streamer": streamer}
            texts.append(sides[name](**inputs, **options, stats=stats))
            end = perf_counter()
            if not torch.equal(texts[-1], texts[0]):
                raise SystemExit(f"{name} gave another text for {batch[0]['id']}")
            about = {"side": name, "id": batch[0]["id"], "kind": batch[0]["kind"]}
            times = {"seconds": end - start, "decode_seconds": end - streamer.times[1]}
            records.append({**about, **times, **asdict(stats)})
            progress.update()
    progress.close()
    return records


def total(records, side, field="seconds", kinds=KINDS):
    return sum(each[field] for each in records if each["side"] == side and each["kind"] in kinds)


def speedups(records, side, groups):
    return [
        total(records, "plain", kinds=kinds) / total(records, side, kinds=kinds)
        for kinds in groups.values()
    ]


def best_lookup(records):
    lookups = {each["side"] for each in records if each["side"].startswith("lookup")}
    return min(lookups, key=lambda side: total(records, side), default=None)


def print_single(records):
    sides = list(dict.fromkeys(each["side"] for each in records))
    groups = {name: kinds for name, kinds in GROUPS.items() if total(records, "plain", kinds=kinds)}
    print(f"\nSpeed-up over plain generate\n{'':26}" + "".join(f"{name:>10}" for name in groups))
    for side in sides:
        ratios = speedups(records, side, groups)
        passes = total(records, side, "passes")
        per_pass = (
            f"  {total(records, side, 'tokens') / passes:.2f} tokens a pass" if passes else ""
        )
        print(f"{side:26}" + "".join(f"{ratio:10.2f}" for ratio in ratios) + per_pass)

    if best := best_lookup(records):
        print(f"\ntreespec over {best}: {total(records, best) / total(records, 'treespec'):.2f}x")
    shares = {}
    for part in ("prefill", "verify", "draft", "choose", "bookkeeping"):
        shares[part] = total(records, "treespec", f"{part}_seconds")
    steps = sum(shares.values()) - shares.pop("prefill")
    print("A step:", ", ".join(f"{part} {time / steps:.2%}" for part, time in shares.items()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--prompts", choices=["report", "tune"], default="report")
    parser.add_argument("--every", type=int, default=1, help="take every n-th prompt")
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--sides", nargs="+", help="run only these beside plain and treespec")
    parser.add_argument("--save", type=Path, help="write the records here, as JSON")
    options = parser.parse_args()

    (model, tokenizer), (stock, _) = load(options.model, True), load(options.model, False)
    chosen, sides = prompts(options.prompts)[:: options.every], single_sides(model, stock)
    if options.sides:
        sides = {name: sides[name] for name in ("plain", "treespec", *options.sides)}
    records = measure(sides, [[prompt] for prompt in chosen], tokenizer, options.tokens)
    print_single(records)
    if options.save:
        options.save.write_text(json.dumps(records, indent=1))


if __name__ == "__main__":
    main()
