"""Times the CPU's kernels: ``python -m bench.kernels``.

The matrix products are compared with a bare read of the weights, which is their lower bound. The
prefill is compared with that of plain `generate`.
"""

import argparse
from pydoc_data.topics import topics
from statistics import median
from time import perf_counter

import numpy as np
import torch

import treespec.hf
from bench.models import MODEL, load
from treespec.cpu import _kernels
from treespec.cpu._four_bits import FourBits, packed_size
from treespec.cpu._program import Program

PROMPT_TOKENS = 1000


def alternate(sides, rounds):
    """Calls the functions in `sides` in turn, `rounds` times. Returns each one's median seconds."""
    times = [[] for _ in sides]
    for _ in range(rounds):
        for side, own in zip(sides, times, strict=True):
            start = perf_counter()
            side()
            own.append(perf_counter() - start)
    return [median(own) for own in times]


def products(model):
    """The seconds of a one-row pass's matmuls, and of torch's fastest read of their weights."""
    weights = [each.weight for each in model.modules() if isinstance(each, torch.nn.Linear)]
    rows = [torch.ones(1, each.shape[1], dtype=each.dtype) for each in weights]
    words = [each.detach().view(-1).view(torch.float32) for each in weights]
    whole = torch.cat(words)
    ours, *reads = alternate(
        [
            lambda: [_kernels.multiply(*pair, None) for pair in zip(rows, weights, strict=True)],
            lambda: [each.sum() for each in words],
            whole.sum,
        ],
        rounds=30,
    )
    return ours, min(reads)


def four_bit_products(model, rows):
    """The same for `rows` rows and the weights in 4 bits, whose products run as one pass."""
    weights = [each.weight for each in model.modules() if isinstance(each, torch.nn.Linear)]
    ends = np.cumsum([packed_size(each.shape) for each in weights])
    memory, program, inputs = np.empty(ends[-1], np.uint8), Program(), {}
    for weight, part in zip(weights, np.split(memory, ends[:-1]), strict=True):
        depth = weight.shape[1]
        inputs[depth] = torch.ones(rows, depth, dtype=weight.dtype)
        program.multiply(program.given(inputs[depth], depth), [(FourBits(weight, part), None, "y")])
    words = torch.from_numpy(memory).view(torch.float32)
    return alternate([lambda: program.run(rows, None, (), inputs, []), words.sum], rounds=30)


def first_token(model, tokenizer):
    cut = {"truncation": True, "max_length": PROMPT_TOKENS}
    prompt = tokenizer(topics["specialnames"], return_tensors="pt", **cut).input_ids
    options = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": 1}
    ours, stock = treespec.hf.generate, type(model).generate
    return alternate([lambda f=f: f(model, prompt, **options) for f in (ours, stock)], rounds=3)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float32"])
    options = parser.parse_args()

    for dtype in options.dtypes:
        model, tokenizer = load(options.model, dtype)
        with torch.no_grad():
            timed = {"one row's matmuls against a read of the weights": products(model)}
        for rows in 1, 4:
            name = f"4-bit matmuls of {rows} row{'s' * (rows > 1)} against a read of their bytes"
            timed[name] = four_bit_products(model, rows)
        timed[f"a prefill of {PROMPT_TOKENS} tokens against plain"] = first_token(model, tokenizer)
        for name, (ours, floor) in timed.items():
            print(
                f"{dtype}, {name}: {ours * 1e3:.1f} ms, {floor * 1e3:.1f} ms, {ours / floor:.2f}x"
            )


if __name__ == "__main__":
    main()
