"""A `BatchDrafter` that remembers what the target predicted after each token."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import treespec.hf


class Followers:
    layers = ()  # indices into the target's hidden_states, for output.hidden_states

    def prefill(self, tokens, output, state):
        self.follower = tokens.new_zeros(output.logits.shape[-1])
        self.follower[tokens[:, :-1]] = tokens[:, 1:]

    def propose(self, state, *, out):
        chain = [state.root]
        for _ in range(4):
            chain.append(self.follower[chain[-1]])
        tokens = torch.nn.functional.pad(torch.stack(chain, 1), (0, out.width - 5))
        rows = torch.arange(out.width, device=tokens.device)
        parents = torch.where(rows < 5, (rows - 1).clamp(min=0), rows)  # Padding is its own parent.
        out.assign(tokens, parents.expand_as(tokens))
        return torch.full(tokens.shape, -0.5, device=tokens.device)

    def commit(self, tree, accepted, output, state):
        self.follower[tree.tokens[:, 0]] = accepted.tokens[:, 0].clamp(min=0)


if __name__ == "__main__":
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    inputs = tokenizer("red green blue red green blue red", return_tensors="pt")
    stats = treespec.hf.Stats()
    output = treespec.hf.generate(
        model, **inputs, max_new_tokens=16, drafter=Followers(), nodes=4, stats=stats
    )
    print(tokenizer.decode(output[0]), f"({stats.tokens_per_pass:.1f} tokens a pass)")
