"""Models of real sizes with random weights, and a drafter whose rows they all reject."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from treespec.drafters import Draft

MAX_ROWS = 256  # These first tokens get logits of 0, so that none is ever chosen.
QWEN3 = {"model_type": "qwen3", "vocab_size": 151_936, "head_dim": 128, "num_key_value_heads": 8}
SIZES = {
    "Qwen3-0.6B": QWEN3
    | {"num_hidden_layers": 28, "hidden_size": 1024, "intermediate_size": 3072}
    | {"num_attention_heads": 16},
    "Qwen3-8B": QWEN3
    | {"num_hidden_layers": 36, "hidden_size": 4096, "intermediate_size": 12_288}
    | {"num_attention_heads": 32},
    "Qwen3-30B-A3B": QWEN3
    | {"model_type": "qwen3_moe", "num_hidden_layers": 48, "hidden_size": 2048}
    | {"moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}
    | {"num_attention_heads": 32, "num_key_value_heads": 4},
}


def part_of(sizes, divisor):
    """The same model with that many times fewer layers and tokens, so in the same proportions."""
    return sizes | {name: sizes[name] // divisor for name in ("num_hidden_layers", "vocab_size")}


def random_model(sizes, device, dtype):
    with torch.device(device), torch.no_grad():
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**sizes), dtype=dtype).eval()
        model.lm_head.weight[:MAX_ROWS] = 0
        # Small embeddings would drown in what attention adds to all rows alike, and then every row
        # would pick the same experts.
        model.get_input_embeddings().weight.normal_(std=10)
    return model


def random_prompt(model, length):
    return torch.randint(MAX_ROWS, model.config.vocab_size, (1, length), device=model.device)


class Wrong:
    """Drafts a binary tree of tokens that a `random_model` never chooses."""

    def start(self, prompt):
        return self

    def propose(self, nodes):
        return Draft(list(range(1 + nodes)), [max(0, row - 1) // 2 for row in range(1 + nodes)])

    def update(self, tree, accepted, logits):
        pass
