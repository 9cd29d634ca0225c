"""How near a CPU's step comes to the speed of memory: ``python -m bench.steps``.

The figure is the time of torch's fastest read of as many bytes as a row needs of the weights, over
the time between two tokens of ``generate(..., nodes=0)``. Models are in bfloat16.
"""

import os
import subprocess
import sys
from argparse import ArgumentParser
from contextlib import contextmanager
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
import peft
import torch
from transformers import AutoTokenizer

import treespec.hf
from bench.models import SMALL_MODEL, encode, load, prompts
from bench.random_models import random_model, random_prompt
from bench.serving import started
from treespec.cli._bench._measure import TokenTimes

SHARED = {"hidden_size": 1024, "num_hidden_layers": 12, "intermediate_size": 3072, "head_dim": 64}
SHARED |= {"num_attention_heads": 16, "num_key_value_heads": 4, "vocab_size": 32_000}
SHARED |= {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
EXPERTS = {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 512}
RANDOM = {
    "Gemma 3": {"model_type": "gemma3_text"},
    "SmolLM3": {"model_type": "smollm3"},
    "Phi-3": {"model_type": "phi3"},
    "Qwen3 with 4 of 32 experts": {"model_type": "qwen3_moe", **EXPERTS},
    "Qwen3 with LoRA of rank 16": {"model_type": "qwen3"},
    "Qwen3.5": {"model_type": "qwen3_5_text", "linear_num_value_heads": 16},
}
MAMBA = {"mamba_n_heads": 32, "mamba_d_head": 64, "mamba_d_state": 128, "num_local_experts": 0}
MAMBA |= {"shared_intermediate_size": 3072, "layer_types": (["mamba"] * 3 + ["attention"]) * 3}
# The settings that other model types need, to be of about the same size.
SETTINGS = {
    "lfm2": {"layer_types": ["conv", "conv", "full_attention"] * 4},
    "gemma4_text": {"hidden_size_per_layer_input": 0, "global_head_dim": 64},
    "granitemoehybrid": MAMBA,
    "glm4_moe": {"n_routed_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 512},
}
# A served model has the small model's tokenizer. With tied embeddings it would repeat one token,
# which the server would guess.
SERVED = {"vocab_size": 49_152, "tie_word_embeddings": False}
LARGE_MODEL = "HuggingFaceTB/SmolLM3-3B"
PROMPT_TOKENS, STEPS, ROUNDS = 64, 24, 9


def model_named(name, **settings):
    if name == "SmolLM2-135M":
        return load(SMALL_MODEL)[0]
    settings |= RANDOM.get(name, {"model_type": name}) | SETTINGS.get(name, {})
    model = random_model(SHARED | settings, "cpu", torch.bfloat16)
    if "LoRA" in name:
        config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(model, config).eval()
    return model


def bytes_of_a_row(model):
    """All weights but the input embeddings and the experts that a row does not pick."""
    config, table = model.config, model.get_input_embeddings().weight
    is_tied = table is model.get_output_embeddings().weight
    total = 0
    for name, weight in model.named_parameters():
        share = config.num_experts_per_tok / len(weight) if ".experts." in name else 1
        total += weight.nbytes * share * (is_tied or weight is not table)
    return int(total)


def step_seconds(model, prompt, steps=STEPS):
    options = {"max_new_tokens": steps + 1, "eos_token_id": None, "nodes": 0}
    treespec.hf.generate(model, prompt, streamer=(times := TokenTimes()), **options)
    return float(np.median(np.diff(times.times[-steps:])))


def seconds_of(function):
    start = perf_counter()
    function()
    return perf_counter() - start


@contextmanager
def through_generate(model, prompt):
    yield lambda: step_seconds(model, prompt)


@contextmanager
def through_engine(model, prompt):
    engine = treespec.hf.Engine(model, nodes=0)

    def step():
        engine.add(prompt[0], max_new_tokens=STEPS + 1, eos_token_id=None)
        times = []
        while engine.busy:
            times.append(seconds_of(engine.step))
        return median(times)

    yield step


@contextmanager
def through_server(model, prompt):
    """The server always drafts, so its text is sampled and cannot be guessed."""

    def step():
        options = {"max_tokens": STEPS + 1, "temperature": 2, "stream": True}
        chunks = server.client.completions.create(model=SMALL_MODEL, prompt=text, **options)
        return float(np.median(np.diff([perf_counter() for _ in chunks])))

    with TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        (tokenizer := AutoTokenizer.from_pretrained(SMALL_MODEL)).save_pretrained(folder)
        text, flags = tokenizer.decode(prompt[0]), ("--served-model-name", SMALL_MODEL, "--port")
        with started("-m", "treespec", "serve", folder, *flags) as server:
            yield step


WAYS = {"generate": through_generate, "engine": through_engine, "server": through_server}


def against_memory(name, way, count):
    model = model_named(name, **SERVED if way == "server" else {})
    prompt, words = random_prompt(model, PROMPT_TOKENS), torch.ones(bytes_of_a_row(model) // 4)
    with WAYS[way](model, prompt) as step:
        rounds = [
            (median(seconds_of(words.sum) for _ in range(STEPS)), step()) for _ in range(count)
        ]
    read, step = np.median(rounds, 0) * 1e3
    ratio = median(read / step for read, step in rounds)
    print(f"{name}: {ratio:.2f} (a read takes {read:.1f} ms, and a step {step:.1f})")


def first_call():
    """Plain decoding runs first, so that reading the file is charged to neither call."""
    model, tokenizer = load(LARGE_MODEL)
    prompt = tokenizer("Tell me about volcanoes.", return_tensors="pt").input_ids
    model.generate(prompt, max_new_tokens=2)
    first, second = (
        seconds_of(lambda: treespec.hf.generate(model, prompt, max_new_tokens=4)) for _ in range(2)
    )
    passes = (first - second) / step_seconds(model, prompt, 8)
    print(f"SmolLM3-3B: {first:.2f} s and then {second:.2f} s, so {passes:.1f} passes more")


def tokens_a_second(name):
    model, tokenizer = model_named(name), load(SMALL_MODEL)[1]
    inputs = encode(tokenizer, prompts("chat")[:1])["input_ids"] % model.config.vocab_size
    options = {"max_new_tokens": 48, "min_new_tokens": 48}
    times = [seconds_of(lambda: treespec.hf.generate(model, inputs, **options)) for _ in range(9)]
    print(48 / np.mean(times[1:]))


def on_a_busy_machine(name):
    """OpenMP reads its environment once, so each side needs a process of its own."""
    command = [sys.executable, "-m", "bench.steps", "--child", name]
    plain = {key: value for key, value in os.environ.items() if key != "GOMP_SPINCOUNT"}
    sides = plain, plain | {"GOMP_SPINCOUNT": "1000"}
    busy = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(2)]
    try:
        rounds = [[float(subprocess.check_output(command, env=e)) for e in sides] for _ in range(3)]
    finally:
        for each in busy:
            each.kill()
    default, short = np.median(rounds, 0)
    print(f"{name}, busy: {default / short:.2f}x ({default:.0f} tokens a second, and {short:.0f})")


def main():
    parser = ArgumentParser(description=__doc__)
    names = ["SmolLM2-135M", *RANDOM]
    parser.add_argument("models", nargs="*", help=f"model types, or any of {names}")
    ways = parser.add_mutually_exclusive_group()
    ways.add_argument("--first-call", action="store_true", help="time SmolLM3-3B's first call")
    ways.add_argument("--busy", action="store_true", help="decode beside two busy processes")
    ways.add_argument("--through", choices=WAYS, default="generate", help="what takes the steps")
    ways.add_argument("--child", help="print this model's tokens a second")
    parser.add_argument("--rounds", type=int, default=ROUNDS, help="of a read and some steps")
    options = parser.parse_args()
    if options.first_call:
        first_call()
    elif options.child:
        tokens_a_second(options.child)
    elif options.busy:
        for name in options.models or names[:1]:
            on_a_busy_machine(name)
    else:
        for name in options.models or names:
            against_memory(name, options.through, options.rounds)


if __name__ == "__main__":
    main()
