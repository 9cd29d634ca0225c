"""Batches, and requests that join and leave: ``python -m bench.batches``.

The model is in float32 and prepacked, so both sides have the same matrix product.
"""

import argparse
from itertools import product

import torch
import transformers as hf

import treespec.hf
from bench.kernels import alternate
from bench.models import SMALL_MODEL, encode, is_grounded, load_prepacked, prompts
from treespec.cli._bench._measure import measure, transformers_side, treespec_side
from treespec.cli._bench._prompts import Prompt
from treespec.cli._bench._report import OURS, PLAIN, speedup, tokens_per_pass

QUESTIONS = (
    "Tell me about {}.",
    "Why do people study {}?",
    "Write a poem on {}.",
    "What is new in {}?",
)
TOPICS = """volcanoes jazz chess bread comets bees glass rivers sleep bridges money whales clocks
    deserts paper football"""


def compare(model, tokenizer, batch, new_tokens, name):
    sides = {PLAIN: transformers_side(model), OURS: treespec_side(model)}
    runs = measure(sides, [batch] * 2, tokenizer, new_tokens)
    assert all(run.equal for run in runs), "a text differs from plain decoding's"
    print(
        f"{name}: {speedup(runs, OURS):.2f}x plain, {speedup(runs, OURS, prefill=False):.2f}x from "
        f"the first token; {tokens_per_pass(runs, OURS):.2f} tokens a pass per request"
    )


def open_questions(model, tokenizer):
    pairs = product(TOPICS.split(), QUESTIONS)
    texts = [question.format(topic) for topic, question in pairs]
    asked = [Prompt(text, "chat", [{"role": "user", "content": text}], []) for text in texts]
    compare(model, tokenizer, asked[::9], 64, "8 open questions")
    compare(model, tokenizer, asked, 48, "64 open questions")


def one_slow_request(model, tokenizer):
    """Batches the long-answer grounded prompt that gains least with the three that gain most."""
    rates = []
    for prompt in filter(is_grounded, prompts("report") + prompts("tune")):
        stats = treespec.hf.Stats()
        options = {"max_new_tokens": 96, "nodes": 15, "stats": stats}
        treespec.hf.generate(model, **encode(tokenizer, [prompt]), **options)
        rates += [(stats.tokens_per_pass, prompt)] * (stats.tokens == 96)
    (rate, slowest), *others = sorted(rates, key=lambda each: each[0])
    batch = [slowest, *(prompt for _, prompt in others[-3:])]
    compare(model, tokenizer, batch, 96, f"4 grounded prompts, one at {rate:.1f} tokens a pass")


def through_slots(model, tokenizer):
    chosen = (prompts("report") + prompts("chat") + prompts("tune"))[:32]
    texts = [encode(tokenizer, [each])["input_ids"][0].tolist() for each in chosen]
    config = hf.GenerationConfig(max_new_tokens=64, eos_token_id=tokenizer.eos_token_id)
    answers = {}

    def side(switch):
        switch(model)
        batching = hf.ContinuousBatchingConfig(
            max_requests_per_batch=8, num_blocks=256, page_size=32, max_batch_tokens=512
        )
        outputs = model.generate_batch(texts, config, batching).values()
        answers[switch] = [each.generated_tokens for each in outputs]

    switches = treespec.hf.enable, treespec.hf.disable
    ours, theirs = alternate([lambda each=each: side(each) for each in switches], rounds=3)
    equal = sum(a == b for a, b in zip(*answers.values(), strict=True))
    print(f"32 mixed requests, 8 slots: {theirs / ours:.2f}x generate_batch; {equal} texts equal")


def tiny_model(*_):
    """This model's pass costs almost nothing, so the time is the host's work for each request."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = hf.LlamaConfig(**sizes, **heads, eos_token_id=None, initializer_range=0.12)
    model, ids = (
        treespec.hf.prepack(hf.LlamaForCausalLM(config).eval()),
        torch.randint(1, 256, (256, 32)),
    )
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 32}
    options["repetition_penalty"] = 1.2
    ways = treespec.hf.generate, type(model).generate
    ours, plain = alternate([lambda f=f: f(model, ids, **options) for f in ways], rounds=9)
    print(f"a tiny model at batch 256, with a repetition penalty: {plain / ours:.2f}x plain")


WORK = {
    each.__name__: each for each in (open_questions, one_slow_request, through_slots, tiny_model)
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--work", nargs="+", choices=WORK, default=list(WORK))
    options = parser.parse_args()
    model, tokenizer = load_prepacked(options.model)
    for name in options.work:
        WORK[name](model, tokenizer)


if __name__ == "__main__":
    main()
