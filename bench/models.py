"""The models and prompts of the benchmarks that decode."""

from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

import treespec.hf
from treespec.cli import _models
from treespec.cli._bench._prompts import BUILT_IN, read_prompts

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load(name, dtype="auto"):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    return model, AutoTokenizer.from_pretrained(name, padding_side="left")


def load_prepacked(name):
    """In float32 and with our product on both sides, so that a ratio shows the loop alone."""
    model, tokenizer = load(name, "float32")
    return treespec.hf.prepack(model), tokenizer


def prompts(purpose):
    """Those to "tune" on, those to "report" on, or more open "chat" to report on."""
    path = Path(__file__).parent / "prompts" / f"{purpose}.jsonl"
    return read_prompts(str(BUILT_IN if purpose == "report" else path))


def text_of(prompt):
    return prompt.chat[-1]["content"]


def encode(tokenizer, batch):
    return _models.encode(tokenizer, [prompt.chat for prompt in batch])


def is_grounded(prompt_or_run):
    return prompt_or_run.category != "chat"
