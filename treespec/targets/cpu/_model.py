"""A stock model whose whole pass, from tokens to logits, is one call of C."""

import copy
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache, StaticCache
from transformers.modeling_outputs import CausalLMOutputWithPast

from treespec.cpu import _kernels
from treespec.cpu._program import Unsupported
from treespec.decode._chains import chain_parents
from treespec.targets import _transformers
from treespec.targets._cache import is_plain, layer_windows
from treespec.targets._hooks import has_hooks
from treespec.targets._kv import Pair
from treespec.targets.cpu._building import EMBEDDINGS, Pass
from treespec.targets.cpu._families import FAMILIES, Family

PROMPT_ROWS = 512  # the most rows in one call, which bounds the scratch memory
# The inputs of `forward` that a whole pass can serve.
INPUTS = {"input_ids", "inputs_embeds", "attention_mask", "position_ids", "logits_to_keep"}
INPUTS |= {"use_cache", "return_dict", "output_hidden_states", "tie_last_hidden_states"}
INPUTS |= {_transformers.CACHE}
TOLERANCE = 1e-4  # of a description's logits in float32, relative to the model's own

_checked: dict[tuple[type, str], bool] = {}  # by a model's class and config


class CpuModel:
    """Its passes serve one call or one engine, since each holds its scratch memory."""

    def __init__(self, model: Any, family: Family) -> None:
        self.model, self.family = model, family
        self._passes: dict[Hashable, Pass] = {}
        self.pass_for(())

    @classmethod
    def of(cls, model: Any) -> "CpuModel | None":
        """Returns None unless the model is as its family's description says. It must be stock."""
        family = FAMILIES.get(type(model).__name__.removesuffix("ForCausalLM"))
        if family is None or not _kernels.is_available() or torch.is_autocast_enabled("cpu"):
            return None
        if has_hooks(model) or any(each.training for each in model.modules()):
            return None
        try:
            found = cls(model, family)
        except (Unsupported, AttributeError, IndexError, TypeError):  # A module was changed.
            return None
        return found if _is_described(model, family) else None

    def pass_for(self, layers: Sequence[int], *, embeds: bool = True) -> Pass:
        """Returns the pass that also gives the hidden states at `layers`."""
        key = embeds, *((type(each), each) for each in layers)
        if key not in self._passes or not self._passes[key].program.is_current():
            self._passes[key] = Pass(self.model, self.family, layers, embeds=embeds)
        self._latest = self._passes[key]
        return self._latest

    def matrices(self) -> list[Tensor]:
        """The weights that a `FourBitCopy` stands in for, as their modules have them now."""
        return [holder[name] for holder, name in self._latest.matrices]

    def takes(self, cache: Any) -> bool:
        """Whether a transformers cache is plain, with the dtype and the windows of the pass."""
        if type(cache) not in (DynamicCache, StaticCache) or not all(map(is_plain, cache.layers)):
            return False
        whole, windows = self._latest, layer_windows(self.model, cache)
        keys = (getattr(each, "keys", None) for each in cache.layers)
        return all(each is None or each.dtype == whole.dtype for each in keys) and all(
            window == (windows[at] if at < len(windows) else None)
            for at, window in whole.windows.items()
        )

    def forward(self, inputs: dict[str, Any], layers: Sequence[int]) -> Any:
        """Returns what the model would for `inputs`, or None if they are not for a whole pass.

        Of the hidden states it has only those at `layers`.
        """
        given = {name: value for name, value in inputs.items() if value is not None}
        cache: Any = given.get(_transformers.CACHE)
        whole = self.pass_for(layers, embeds="input_ids" in given)
        rows, mask = given.get("input_ids", given.get("inputs_embeds")), given.get("attention_mask")
        if given.keys() - INPUTS or whole.recurrent or rows is None or not rows.numel():
            return None
        if not self.takes(cache):
            return None
        (batch, count), past = rows.shape[:2], int(cache.get_seq_length())
        if mask is not None and getattr(mask, "shape", None) != (batch, past + count):
            return None
        mask = None if mask is None else (mask != 0).numpy()
        if given.keys() >= {"input_ids", "inputs_embeds"}:
            return None
        if "inputs_embeds" in given:
            fits = (rows.shape[2], rows.dtype) == (whole.size, whole.dtype)
        else:
            fits = 0 <= int(rows.min()) <= int(rows.max()) < whole.tokens
        positions = given.get("position_ids", torch.arange(past, past + count, device="cpu")[None])
        scored = given.get("logits_to_keep") or count
        if not (fits and rows.is_cpu and positions.ndim == 2 and isinstance(scored, int)):
            return None

        buffers = {at: _with_room(cache, at, whole, batch, past, count) for at in whole.windows}
        logits, states = _read(
            whole, rows, positions, mask, buffers, past, min(scored, count), layers
        )
        for at in whole.windows:
            cache.update(*(each[:, :, -count:] for each in buffers.pop(at)), at)
        fields: Any = {_transformers.CACHE: cache, "hidden_states": states or None}
        return CausalLMOutputWithPast(logits=logits, **fields)


def _with_room(cache: Any, at: int, whole: Pass, batch: int, past: int, count: int) -> Pair:
    """Returns a copy of what a layer holds of its `past` tokens, with room for `count` more."""
    layer, (heads, size) = cache.layers[at] if past else None, whole.sizes[at]
    held = min(past, layer.keys.shape[2]) if layer is not None else 0
    keys, values = torch.empty(2, batch, heads, held + count, size, dtype=whole.dtype, device="cpu")
    if layer is not None:
        keys[:, :, :held], values[:, :, :held] = layer.keys[:, :, :held], layer.values[:, :, :held]
    return keys, values


def _read(
    whole: Pass,
    rows: Tensor,
    positions: Tensor,
    mask: np.ndarray | None,
    buffers: dict[int, Pair],
    past: int,
    scored: int,
    layers: Sequence[int],
    step: int = 0,
) -> tuple[Tensor, dict[int, Tensor]]:
    """Runs ``[B, T]`` tokens or embeddings as chains, `step` tokens of each at a time.

    Returns the logits of the last `scored`, and the hidden states at `layers`. Recurrent layers
    start from nothing.
    """
    (batch, count), step = rows.shape[:2], step or max(1, PROMPT_ROWS // len(rows))
    angles = whole.angles(positions.expand(batch, -1))
    shapes = (shape for pair in whole.recurrent.values() for shape in pair)
    states = [torch.zeros(batch, *each, dtype=torch.float32, device="cpu") for each in shapes]
    results = []
    for start in range(0, count, step):
        part, width = slice(start, start + step), min(step, count - start)
        starts, caches = width * np.arange(batch + 1), []
        for at, (keys, values) in buffers.items():
            held = keys.shape[2] - count
            real = None if mask is None else mask[:, past - held :]
            ends = np.full(batch, held + start), np.zeros(batch, np.int64)
            caches.append((keys, values, (starts, *ends, None, None, real, whole.windows[at])))
        wanted = np.arange(max(0, count - scored - start), width)
        inputs = {name: each[:, part].flatten(0, 1).contiguous() for name, each in angles.items()}
        tokens: Tensor | None = rows[:, part].flatten(0, 1).contiguous()
        if rows.ndim == 3:
            inputs[EMBEDDINGS], tokens = tokens, None  # type: ignore[assignment]
        chains = chain_parents(torch.full((batch,), width, device="cpu"), width)
        found = whole.run(
            batch * width,
            tokens if tokens is None else tokens.long(),
            (starts[:-1, None] + wanted).ravel(),
            inputs,
            caches,
            states,
            (starts, chains),
        )
        if states:
            whole.program.commit(np.full(batch, width - 1))
        results.append([each.view(batch, len(each) // batch, each.shape[1]) for each in found])
    logits, *hidden = (torch.cat(each, 1) for each in zip(*results, strict=True))
    return logits, dict(zip(layers, hidden, strict=True))


def _is_described(model: Any, family: Family) -> bool:
    """Whether a small model with the same settings gets its own logits from the description.

    A new release of transformers may have changed the family's code.
    """
    config = model.config
    key = type(model), repr(vars(config))
    if key not in _checked:
        try:
            with torch.no_grad(), torch.device("cpu"):
                _checked[key] = _error_of(_small_like(model), family) < TOLERANCE
        except Exception:  # Unusual settings may not shrink.
            _checked[key] = False
    return _checked[key]


def _error_of(small: Any, family: Family) -> float:
    whole, tokens = Pass(small, family, ()), torch.arange(3, 12)[None]
    buffers = {at: _with_room(None, at, whole, 1, 0, 9) for at in whole.windows}
    found, _ = _read(whole, tokens, tokens - 3, None, buffers, 0, 9, (), step=5)
    expected = small(tokens, use_cache=False).logits
    return float((found - expected).norm() / expected.norm())


def _small_like(model: Any) -> Any:
    """Returns a narrow model of the first layers, with random weights and a short window.

    It takes no number from torch's generator, which would change a sampled text.
    """
    config, generator = copy.deepcopy(model.config), torch.Generator().manual_seed(0)
    decoder, count = model.model, config.num_hidden_layers
    attention = next(each.self_attn for each in decoder.layers if hasattr(each, "self_attn"))
    config.head_dim, config.num_hidden_layers = attention.head_dim, min(count, 6)
    small = {"hidden_size": 32, "intermediate_size": 24, "moe_intermediate_size": 8}
    small |= {"num_attention_heads": 4, "num_key_value_heads": 2, "sliding_window": 4}
    small |= {"linear_num_value_heads": 4, "linear_num_key_heads": 2, "vocab_size": 16}
    for name, value in vars(config).items():
        if isinstance(value, list) and len(value) == count and "layer" in name:
            vars(config)[name] = value[: config.num_hidden_layers]
        elif name in small and value:
            vars(config)[name] = small[name]
    config.pad_token_id = None
    with torch.device("meta"):
        found = type(model)(config)
    found = found.float().to_empty(device="cpu").eval()
    for weight in found.parameters():
        weight.normal_(0, weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.5, generator=generator)
    for name, buffer in found.named_buffers():
        buffer.copy_(model.get_buffer(name))
    return found
