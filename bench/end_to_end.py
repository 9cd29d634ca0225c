"""What the kernels and the trees each give: ``python -m bench.end_to_end MODEL``.

A "side" is one way of decoding. The baseline is treespec with ``nodes=0``: its kernels, no trees.
"""

import argparse
from pydoc_data.topics import topics
from timeit import repeat

import torch

import treespec.hf
from bench.models import MODEL, is_grounded, load, prompts, text_of
from treespec.cli._bench._measure import measure, transformers_side, treespec_side
from treespec.cli._bench._prompts import read_prompts
from treespec.cli._bench._report import OURS, PLAIN, compared_sides, speedup, tokens_per_pass, total
from treespec.targets._shortcuts import Shortcuts
from treespec.targets.cpu._copy import FourBitCopy

OPEN_CATEGORIES = "writing", "roleplay", "stem", "humanities", "qa"


def llama_cpp(path, end_token):
    """A side that decodes greedily from the same tokens, on as many threads as torch uses."""
    from llama_cpp import Llama

    threads = torch.get_num_threads()
    model = Llama(path, n_ctx=4096, n_threads=threads, n_threads_batch=threads, verbose=False)

    def decode(inputs, _, streamer=None, max_new_tokens=0, **options):
        text = inputs["input_ids"][0].tolist()
        limit, put = len(text) + max_new_tokens, streamer.put if streamer else lambda _: None
        put(inputs["input_ids"])
        model.reset()  # Otherwise it reuses the last prompt's KV cache, which no other side does.
        for token in model.generate(list(text), temp=0):
            text.append(token)
            put(torch.tensor([token]))
            if token == end_token or len(text) == limit:
                return torch.tensor([text])

    return decode


def as_it_loads(side):
    """Leaves sampling to the model's own `generation_config`."""
    kept = "streamer", "max_new_tokens"
    return lambda *given, **options: side(*given, **{k: options[k] for k in kept if k in options})


def open_questions(path, count):
    """The first turns of `count` of Spec-Bench's questions in each open category, evenly spaced."""
    found, chosen = read_prompts(path), []
    for name in OPEN_CATEGORIES:
        own = [each for each in found if each.category == name]
        chosen += own[:: len(own) // count][:count]
    return [each._replace(category="chat", later_turns=[]) for each in chosen]


def after_a_long_text(chosen, tokenizer, tokens):
    """Puts a part of Python's manual, which has nothing to do with them, before the prompts."""
    text = tokenizer.decode(tokenizer(topics["specialnames"][: 8 * tokens]).input_ids[:tokens])
    return [p._replace(chat=[p.chat[0] | {"content": f"{text}\n\n{text_of(p)}"}]) for p in chosen]


def print_sides(runs):
    print("From the first token: tokens a second, speed-up (with the prefill), and tokens a pass")
    for name in "chat", "grounded":
        own = [run for run in runs if is_grounded(run) == (name == "grounded")]
        for side in [PLAIN, *compared_sides(own)] if own else ():
            rate = total(own, side, "decode_tokens") / total(own, side, "decode_seconds")
            print(
                f"{name:9}{'nodes=0' if side == PLAIN else side:24}{rate:7.1f}"
                f"{speedup(own, side, prefill=False):6.2f}x ({speedup(own, side):.2f}x)"
                f"{tokens_per_pass(own, side):6.2f}  {total(own, side, 'equal'):.0f} equal texts"
            )


def print_shares(runs):
    shares = {
        part: sum(run.stats[f"{part}_seconds"] for run in runs if run.side == OURS)
        for part in ("verify", "draft", "choose", "bookkeeping")
    }
    step = sum(shares.values())
    print("A step:", ", ".join(f"{part} {time / step:.2%}" for part, time in shares.items()))


def print_making(model, runs):
    plain = [run.stats for run in runs if run.side == PLAIN]
    one_pass = sum(s["verify_seconds"] for s in plain) / sum(s["passes"] - 1 for s in plain)
    whole = Shortcuts(model).cpu_model
    share = FourBitCopy.size_for(whole) / sum(each.nbytes for each in model.parameters())
    # A virtual machine is slow to hand out memory that it has not used lately.
    first, again = (
        time / one_pass for time in repeat(lambda: FourBitCopy(whole), number=1, repeat=2)
    )
    print(f"The copy takes {share:.3f} of the model's size.")
    print(f"Making it takes {first:.1f} passes, and {again:.1f} in the memory just freed.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", nargs="?", default=MODEL)
    add("--questions", help="Spec-Bench's file, for open chat (default: the tuning prompts)")
    add("--each", type=int, default=1, help="how many questions to take from each open category")
    add("--grounded", type=int, default=0, metavar="N", help="add every N-th grounded prompt")
    add("--context", type=int, metavar="N", help="put N tokens of other text before each prompt")
    add("--tokens", type=int, default=96)
    add("--sampled", action="store_true", help="sample as the model's own settings say")
    add("--generate", action="store_true", help="time transformers' own `generate` too")
    add("--drafters", nargs="+", default=[], help='names to time too, such as "lookup" or a folder')
    add("--gguf", nargs="+", default=[], help="GGUF files of the model, to time llama.cpp too")
    options = parser.parse_args()

    model, tokenizer = load(options.model)
    sides = {PLAIN: treespec_side(model, nodes=0), OURS: treespec_side(model)}
    sides |= {"generate": transformers_side(model)} if options.generate else {}
    for name in options.drafters:
        sides[name] = treespec_side(model, drafter=treespec.hf.load_drafter(name, model))
    if options.sampled:
        sides = {name: as_it_loads(side) for name, side in sides.items()}
    for path in options.gguf:
        sides[f"llama.cpp, {path.rpartition('-')[2]}"] = llama_cpp(path, tokenizer.eos_token_id)
    chosen = [each for each in prompts("tune") if not is_grounded(each)][: 5 * options.each]
    if options.questions:
        chosen = open_questions(options.questions, options.each)
    if options.grounded:
        chosen += [*filter(is_grounded, prompts("report"))][:: options.grounded]
    if options.context:
        chosen = after_a_long_text(chosen, tokenizer, options.context)
    # The copy is made once for a model, and is timed apart.
    greeting = tokenizer("Hi", return_tensors="pt")
    treespec.hf.generate(model, **greeting, max_new_tokens=8, drafter="self")
    runs = measure(sides, [[each] for each in chosen], tokenizer, options.tokens)
    print_sides(runs)
    print_shares(runs)
    print_making(model, runs)


if __name__ == "__main__":
    main()
