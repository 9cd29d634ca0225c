"""The models and prompts of the benchmarks that decode."""

import json
from pathlib import Path
from time import perf_counter

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import treespec.hf

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load(name, prepacked):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    return treespec.hf.prepack(model) if prepacked else model, tokenizer


def prompts(purpose):
    """Those to "tune" on, those to "report" on, or more open "chat" to report on."""
    return json.loads((Path(__file__).parent / "prompts" / f"{purpose}.json").read_text())


def encode(tokenizer, batch):
    chats = [[{"role": "user", "content": prompt["text"]}] for prompt in batch]
    return tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )


class TokenTimes:
    """A streamer that notes when the prompt comes, and then each new token."""

    def __init__(self):
        self.times = []

    def put(self, tokens):
        self.times.append(perf_counter())

    def end(self):
        pass
