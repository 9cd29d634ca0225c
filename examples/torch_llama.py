"""Tree decoding on a Llama of one's own: ``python examples/torch_llama.py QUESTION...``.

The model is plain torch with a static cache, and reads SmolLM2's weights. It needs no transformers,
only `huggingface_hub`, `safetensors` and `tokenizers`.
"""

import json
import sys
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from tokenizers import Tokenizer
from torch.nn.functional import rms_norm, silu

import treespec as ts
from treespec import ops

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Llama:
    def __init__(self, name: str, batch: int, slots: int = 1024, dtype=torch.bfloat16):
        folder = Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors"]))
        self.config = config = json.loads((folder / "config.json").read_text())
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.weights = {
            key.removeprefix("model.").removesuffix(".weight"): weight.to(dtype)
            for key, weight in load_file(folder / "model.safetensors").items()
        }
        self.head_size = size = config["hidden_size"] // config["num_attention_heads"]
        layers, heads = config["num_hidden_layers"], config["num_key_value_heads"]
        self.cache = torch.zeros(layers, 2, batch, heads, slots, size, dtype=dtype)
        rates = config["rope_theta"] ** (-torch.arange(0, size, 2) / size)
        angles = torch.arange(slots)[:, None] * rates.repeat(2)
        self.cos, self.sin = angles.cos().to(dtype), angles.sin().to(dtype)
        self.sin[:, : size // 2] *= -1

    def chat_prompt(self, question: str) -> list[int]:
        text = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
        return self.tokenizer.encode(text).ids

    def project(self, name: str, inputs: torch.Tensor) -> torch.Tensor:
        return ops.linear(inputs, self.weights[name])

    def norm(self, name: str, hidden: torch.Tensor) -> torch.Tensor:
        return rms_norm(hidden, hidden.shape[-1:], self.weights[name], self.config["rms_norm_eps"])

    def run(self, tree: ts.Tree, past: torch.Tensor, cache: torch.Tensor) -> torch.Tensor:
        """Caches the rows from slot `past` on, and returns their hidden states, [B, N, size]."""
        positions = ts.position_ids(tree, past)[..., None]
        cos, sin = self.cos[positions], self.sin[positions]
        requests, slots = torch.arange(len(past))[:, None], past[:, None] + torch.arange(tree.width)
        hidden = self.weights["embed_tokens"][tree.tokens]
        for index, (keys, values) in enumerate(cache):
            layer = f"layers.{index}."
            inputs = self.norm(layer + "input_layernorm", hidden)
            query, key, value = (
                self.project(f"{layer}self_attn.{part}_proj", inputs).unflatten(
                    -1, (-1, self.head_size)
                )
                for part in "qkv"
            )
            query, key = (x * cos + x.roll(self.head_size // 2, -1) * sin for x in (query, key))
            keys[requests, :, slots], values[requests, :, slots] = key, value
            mixed = ops.tree_attention(query.transpose(1, 2), keys, values, tree, past)
            hidden = hidden + self.project(layer + "self_attn.o_proj", mixed.flatten(2))
            inputs = self.norm(layer + "post_attention_layernorm", hidden)
            gate, up = (self.project(f"{layer}mlp.{part}_proj", inputs) for part in ("gate", "up"))
            hidden = hidden + self.project(layer + "mlp.down_proj", silu(gate) * up)
        return hidden

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.project("embed_tokens", self.norm("norm", hidden))  # SmolLM2 ties the two.

    def prefill(self, slot: int, tokens: list[int]) -> None:
        """A text is a tree too: each token's parent is the one before it."""
        chain = ts.Tree(torch.tensor([tokens]), [[0, *range(len(tokens) - 1)]])
        self.run(chain, torch.tensor([0]), self.cache[:, :, slot : slot + 1])


@torch.inference_mode()
def generate(model: Llama, prompts: list[list[int]], limit: int = 200, **options):
    """Returns each prompt's new tokens, and the number of passes."""
    spec = ts.Speculator(batch=len(prompts), like=model.cache, **options)
    for prompt in prompts:
        slot = spec.add(prompt, limit=limit, end_tokens=[model.config["eos_token_id"]])
        model.prefill(slot, prompt[:-1])
    answers, passes = [[] for _ in prompts], 0
    while spec.busy:
        tree, past = spec.propose()
        accepted = spec.accept(model.logits(model.run(tree, past, model.cache)))
        ts.compact_kv(model.cache, accepted, past, batch_axis=2)
        for answer, tokens in zip(answers, accepted.tolist(), strict=True):
            answer += tokens
        passes += 1
    return answers, passes


def main(*questions: str) -> None:
    model = Llama(MODEL, batch=len(questions))
    answers, passes = generate(model, [model.chat_prompt(each) for each in questions])
    print(*model.tokenizer.decode_batch(answers), sep="\n\n")
    print(f"{sum(map(len, answers))} tokens in {passes} passes")


if __name__ == "__main__":
    main(*sys.argv[1:] or ["Repeat exactly: the cat sat on the mat by the door."])
