"""Reading the prompts, by transformers' own prefill."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from treespec.decode._devices import wait_for
from treespec.decode._protocols import Output
from treespec.hf._support import prompt_slots
from treespec.hf._target import hidden_state_options


def prefill(
    model: Any, input_ids: Tensor, config: Any, inputs: dict[str, Any], layers: Sequence[int]
) -> Output:
    inputs = inputs | hidden_state_options(layers) | {"use_cache": True}
    length, step, states = input_ids.shape[1], config.prefill_chunk_size, []
    ends, slots = [length], prompt_slots(config, inputs, length)
    if layers and step:  # transformers would give the last chunk's hidden states alone.
        cached = int(inputs["cache"].get_seq_length()) - (slots - length)
        ends[:0] = range(max(0, cached) + step, length, step)
        if inputs.get("attention_mask") is None:
            inputs["attention_mask"] = input_ids.new_ones(len(input_ids), slots)
    for start, end in pairwise([0, *ends]):
        cut = ("attention_mask", "position_ids") if end < length else ()
        own = inputs | {name: inputs[name][:, : end - length] for name in cut}
        # Of a whole text transformers skips what is cached. Otherwise it reads all that it gets.
        outputs = model._prefill(input_ids[:, start * (slots > length) : end], config, own)
        states.append([outputs.hidden_states[at] for at in layers])
    wait_for(outputs.logits.device)
    joined = (torch.cat(each, 1) if each[1:] else each[0] for each in zip(*states, strict=True))
    return Output(outputs.logits[:, -1:], tuple(joined))
