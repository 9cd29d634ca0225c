"""Calls of a real length for the probe, whose cached text is made up and so takes no pass.

A window or a stretched RoPE in foreign code passes a probe of five tokens. So two requests, at the
two ends of a call's lengths, share a pass, and each must get the logits that it would alone.
"""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from treespec.targets import _transformers
from treespec.targets._cache import cache_layers
from treespec.targets._models import Obstacle, position_limit, rope_switches
from treespec.targets._plain import PlainSteps

MAX_NEW_TOKENS = 4096  # that one probe vouches for
STEP = 512  # Its end is rounded down to a multiple of this, so that prompts can share a probe.
MAX_BYTES = 2**31  # of the two made-up caches
SPARE_POSITIONS = 16  # for the probe's own rows


class Lengths(NamedTuple):
    shortest: int
    longest: int
    wanted: int  # the length at which the call ends


def lengths_to_probe(call: PlainSteps) -> list[Lengths]:
    """Returns first a wide range, whose result later calls can share, and then the call's own."""
    cached = 0 if call.mask is None else call.mask.shape[-1]
    now = max(cached, call.text.shape[1])
    wanted = now + max(0, call.max_length - call.text.shape[1])
    first = int(call.mask.sum(-1).min()) if call.mask is not None and call.mask.ndim == 2 else now
    switches = [at for _, at in rope_switches(call.model)]
    start = max([0, *(at for at in switches if at <= now)])
    end = min([now // STEP * STEP + MAX_NEW_TOKENS, *(at for at in switches if at > now)])
    wide = min(end, 1 << (wanted - 1).bit_length())
    return [Lengths(start, wide, wanted), Lengths(max(start, first), min(end, wanted), wanted)]


def lengthened(
    short: PlainSteps, lengths: Lengths, new_cache: Callable[[], Any]
) -> list[PlainSteps]:
    """Returns a call of two requests, one long and one short, and then a call of each alone.

    Their prompts end in those of `short`, which has two, and all before that is cached.
    """
    if short.is_encoder_decoder or short.uncached or len(short.text) != 2:
        raise Obstacle("it cannot be checked")
    prompt, inputs, generator = short.text, dict(short.inputs), torch.Generator().manual_seed(0)
    limits = position_limit(short.model), *(at for _, at in rope_switches(short.model))
    most = min([at - SPARE_POSITIONS for at in limits if at >= lengths.longest], default=2**62)
    most = max(1, min(lengths.longest, most) - prompt.shape[1])
    counts = [most, min(most, max(0, lengths.shortest - prompt.shape[1]))]
    short.prefill()  # It shows each layer's sizes.
    samples = {
        at: (layer.keys, layer.values)
        for at, layer in enumerate(cache_layers(short.cache))
        if getattr(layer, "keys", None) is not None
    }
    if most * sum(each[:, :, 0].nbytes for pair in samples.values() for each in pair) > MAX_BYTES:
        raise Obstacle("it is too long to check")

    def made_up(like: torch.Tensor, size: float) -> torch.Tensor:
        shape = 1, like.shape[1], most, like.shape[3]
        values = torch.randn(shape, generator=generator, device="cpu").to(like)
        return values * size * like.std()

    # Attention averages the values, so they are made large enough for each one to matter.
    fillers = {at: (made_up(k, 1), made_up(v, most**0.5)) for at, (k, v) in samples.items()}

    def call_of(requests: list[int]) -> PlainSteps:
        cache, held = new_cache(), max(counts[at] for at in requests)
        for at, pair in fillers.items() if held else ():
            cache.update(*(e[:, :, -held:].expand(len(requests), -1, -1, -1) for e in pair), at)
        _transformers.count_as_read(cache, held)
        text = torch.nn.functional.pad(prompt[requests], (held, 0), value=int(prompt[0, 0]))
        first = text.new_tensor([held - counts[at] for at in requests])
        mask = (torch.arange(text.shape[1], device=text.device) >= first[:, None]).long()
        given = inputs | {short.keyword: cache, "attention_mask": mask}
        if "position_ids" in given:
            given["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
        return PlainSteps(short.model, text, copy.copy(short.config), given)

    return [call_of(each) for each in ([0, 1], [0], [1])]
