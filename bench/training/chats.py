"""The model writes both sides of short chats, and its hidden states are kept."""

import random
from typing import NamedTuple

import torch
import transformers as hf

BATCH, LENGTH, LONGEST_QUESTION = 256, 192, 40
OPENERS = [
    "What is", "What are", "How do I", "How does", "How can", "Why", "Explain", "Describe",
    "Write a", "Write a Python function", "Write a short story about", "Give me", "List", "Can you",
    "I need", "I'm", "Suggest", "Compare", "Tell me about", "Who", "Summarize", "If a", "Should I",
    "Rewrite this sentence:", "Draft an email", "What should I", "Is it", "Imagine you are",
    "Help me", "Create a",
]  # fmt: skip


class Chats(NamedTuple):
    tokens: torch.Tensor  # [B, T]
    states: torch.Tensor  # [B, T, (layers + 1) * H]; the last is the final norm's input
    is_answer: torch.Tensor  # [B, T]


class Speakers:
    """Whose turn it is in one chat. A question starts with an opener, and ends at a "?"."""

    def __init__(self, tokenizer):
        self.tokenizer, self.asking, self.spoken = tokenizer, True, 0
        self.forced = tokenizer.encode(random.choice(OPENERS))

    def next_token(self, drawn):
        """The token, and whether it is the model's own in an answer."""
        if self.forced:
            return self.forced.pop(0), False
        self.spoken, answering, end = self.spoken + 1, not self.asking, self.tokenizer.eos_token_id
        asked = self.spoken > LONGEST_QUESTION or "?" in self.tokenizer.decode(drawn)
        if drawn == end or (self.asking and asked):
            turn = "assistant\n" if self.asking else f"user\n{random.choice(OPENERS)}"
            self.forced = [end] * (drawn != end) + self.tokenizer.encode(f"\n<|im_start|>{turn}")
            self.asking, self.spoken = not self.asking, 0
        return drawn, answering


class Preallocated(hf.DynamicLayer):
    """At this batch size, copying the cache at each step would cost more than the model."""

    def __init__(self):
        super().__init__()
        self.store, self.used = None, 0

    def update(self, keys, values, *args, **kwargs):
        if self.store is None:
            self.store = keys.new_empty(2, BATCH, keys.shape[1], LENGTH, keys.shape[3])
        new = slice(self.used, self.used + keys.shape[2])
        self.store[0, :, :, new], self.store[1, :, :, new], self.used = keys, values, new.stop
        return self.store[:, : len(keys), :, : self.used]

    def get_seq_length(self):
        return self.used


def folded_attention(module, query, keys, values, mask, **_):
    attend = torch.nn.functional.scaled_dot_product_attention
    if query.shape[2] > 1:
        return attend(query, keys, values, is_causal=True, enable_gqa=True).transpose(1, 2), None
    mixed = attend(query.view(*keys.shape[:2], -1, query.shape[3]), keys, values)
    return mixed.reshape(len(query), 1, -1, query.shape[3]), None


hf.AttentionInterface.register("folded", folded_attention)


@torch.no_grad()
def write_chats(model, tokenizer, layers):
    """A batch, from a model with the attention "folded". Questions are sampled hotter."""
    template = tokenizer.apply_chat_template([{"role": "user", "content": "@"}], tokenize=False)
    new = torch.tensor([tokenizer.encode(template.partition("@")[0])])
    cache = hf.Cache(layers=[Preallocated() for _ in range(model.config.num_hidden_layers)])
    speakers = [Speakers(tokenizer) for _ in range(BATCH)]
    columns, is_answer = [], torch.zeros_like(new, dtype=torch.bool)
    options = {"output_hidden_states": True, "tie_last_hidden_states": False, "logits_to_keep": 1}
    while cache.get_seq_length() < LENGTH:
        output = model(new, cache=cache, use_cache=True, **options)
        states = torch.cat([output.hidden_states[at] for at in (*layers, -1)], -1).bfloat16()
        columns.append([each.expand(BATCH, *each.shape[1:]) for each in (new, states, is_answer)])
        best, names = output.logits[:, -1].expand(BATCH, -1).topk(24)
        temperatures = torch.tensor([[1.0 if each.asking else 0.4] for each in speakers])
        drawn = names.gather(1, (best / temperatures).softmax(-1).multinomial(1))[:, 0].tolist()
        chosen = [each.next_token(token) for each, token in zip(speakers, drawn, strict=True)]
        new, is_answer = (torch.tensor(each)[:, None] for each in zip(*chosen, strict=True))
    return Chats(*(torch.cat(each, 1) for each in zip(*columns, strict=True)))
