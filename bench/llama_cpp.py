"""examples/llama_cpp_loop.py against plain llama.cpp, in one run: ``python -m bench.llama_cpp``.

Both are timed from the prompt to the last token. Plain decoding is the same bare loop with one row,
on a context of one sequence, so it has none of the overhead of `Llama.generate`.
"""

import argparse
import os
from itertools import islice
from time import perf_counter
from typing import NamedTuple

import treespec
from bench.gguf_files import gguf_file
from bench.models import MODEL, is_grounded, prompts


class Run(NamedTuple):
    tokens: list[int]
    passes: int
    seconds: float


def plain_steps(context, prompt, limit):
    context.prefill(prompt[:-1])
    token = prompt[-1]
    for position in range(len(prompt) - 1, len(prompt) - 1 + limit):
        token = int(context.run([token], [position], [[0]]).argmax())
        yield [token]
        if token == context.llama.token_eos():
            return


def library_steps(llama, prompt, limit):
    llama.reset()  # Otherwise it reuses the last prompt's KV cache, which no other side does.
    for token in islice(llama.generate(prompt, temp=0), limit):
        yield [token]
        if token == llama.token_eos():
            return


def timed(steps):
    start, found = perf_counter(), list(steps)
    return Run([token for step in found for token in step], len(found), perf_counter() - start)


def rate(runs):
    return sum(len(run.tokens) for run in runs) / sum(run.seconds for run in runs)


def main():
    import llama_cpp

    from examples.llama_cpp_loop import Context, chat_prompt, generate

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--kind", default="Q4_0", help="the GGUF's quantisation")
    parser.add_argument("--prompts", choices=["report", "tune", "chat"], default="report")
    parser.add_argument("--every", type=int, default=1, help="take every n-th prompt")
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--flash-attention", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()

    llama = llama_cpp.Llama(
        gguf_file(options.model, options.kind),
        n_ctx=4096,
        n_threads=options.threads,
        n_threads_batch=options.threads,
        flash_attn=options.flash_attention,
        verbose=False,
    )
    plain, shared, spec = Context(llama, sequences=1), Context(llama), treespec.Speculator()
    sides = {
        "plain": lambda *request: plain_steps(plain, *request),
        "Llama.generate": lambda *request: library_steps(llama, *request),
        "treespec": lambda *request: generate(shared, spec, *request),
    }
    for side in sides.values():
        timed(side(chat_prompt(llama, [{"role": "user", "content": "Hello."}]), 4))

    groups = {"chat": [], "grounded": []}
    for index, prompt in enumerate(prompts(options.prompts)[:: options.every]):
        tokens, names = chat_prompt(llama, prompt.chat), list(sides)
        names = names[index % len(names) :] + names[: index % len(names)]  # Each side gets to lead.
        runs = {name: timed(sides[name](tokens, options.tokens)) for name in names}
        groups["grounded" if is_grounded(prompt) else "chat"].append(runs)

    for group, found in groups.items():
        for name in sides if found else []:
            own, base = ([runs[side] for runs in found] for side in (name, "plain"))
            per_pass = sum(len(run.tokens) for run in own) / sum(run.passes for run in own)
            equal = sum(a.tokens == b.tokens for a, b in zip(own, base, strict=True))
            print(
                f"{group:9}{name:15}{rate(own):7.1f} tokens/s{rate(own) / rate(base):6.2f}x"
                f"{per_pass:6.2f} tokens a pass  {equal} of {len(own)} texts equal plain's"
            )
    costs = {width: round(1e3 * seconds, 1) for width, seconds in (spec.costs or {}).items()}
    print("A pass in ms, by width, as treespec measured it:", costs)


if __name__ == "__main__":
    main()
