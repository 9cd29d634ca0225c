"""What heads with a checkpoint of their own share: fitting a target, and taking in the tensors."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from treespec.heads._checkpoint import Settings
from treespec.heads._head import Head, check_fit
from treespec.targets._transformers import use_sdpa

MOST_LAYERS = 64
# The keys of every checkpoint that `speculators` writes, which say nothing about the computation.
SPECULATORS_KEYS = (
    "architectures",
    "auto_map",
    "dtype",
    "embed_requires_grad",
    "has_no_defaults_at_init",
    "speculators_config",
    "speculators_model_type",
    "speculators_version",
    "tie_word_embeddings",
    "torch_dtype",
    "transformers_version",
)
LAYER_SWITCHES = (
    "attention_bias",
    "mlp_bias",
    "return_dict",
    "tie_word_embeddings",
    "use_cache",
    "use_sliding_window",
)
RENAMED = {
    "midlayer.": "layers.0.",
    "encoder.fc.": "fc.",
    "encoder.output_norm_enc.": "hidden_norm.",
}
# Only training needs these. A confidence head sizes a chain, which calibration does here.
UNUSED = re.compile(r"t2d$|verifier_|confidence_head\.|.*rotary_emb\.inv_freq$")


class Trained(Head):
    """Subclasses build their modules with no memory, and `take` then fills them."""

    def __init__(self, settings: Settings, kind: Any, model: Any) -> None:
        """`settings` describe the head's layers, which are those of the config class `kind`."""
        super().__init__()
        self.config = config = _layer_config(settings, kind)
        self.draft_vocabulary: int = settings.get("draft_vocab_size", int, config.vocab_size)
        target = model.config.get_text_config(decoder=True)
        self.target_layers, self.target_width = target.num_hidden_layers, target.hidden_size
        check_fit(
            ("width", config.hidden_size, target.hidden_size),
            ("vocabulary", config.vocab_size, target.vocab_size),
            ("number of layers", settings.get("num_target_layers", int, None), self.target_layers),
        )
        kinds = settings.get("layer_types", list, ["full_attention"] * config.num_hidden_layers)
        window = settings.get("sliding_window", int, None)
        self.windows = [window if each == "sliding_attention" else None for each in kinds]
        # In a tuple, so that the target's modules do not become the head's.
        self._lent = model.get_input_embeddings(), model.get_output_embeddings()
        self.scales_embeddings = True  # as the target's own module does

    def read_layers(self, settings: Settings, name: str, shift: int, default: Any = None) -> None:
        """Layer id k stands for ``hidden_states[k + shift]``."""
        ids = settings.get(name, list, None) or default
        if not ids:
            raise ValueError(f"its config has no {settings.prefix}{name}")
        if not all(type(k) is int and 0 <= k + shift <= self.target_layers for k in ids):
            raise ValueError(
                f"it reads the layers {ids!r:.80}, and the target has {self.target_layers}"
            )
        self.reads = tuple(k + shift for k in ids)

    def take(self, tensors: dict[str, Tensor], like: Tensor) -> None:
        given = {_renamed(name): each for name, each in tensors.items() if not UNUSED.match(name)}
        width, vocabulary, offsets = (
            self.target_width,
            self.config.vocab_size,
            given.pop("d2t", None),
        )
        if "embed_tokens.weight" in given:
            self.embed_tokens = nn.Embedding(vocabulary, width, device="meta")
        if "lm_head.weight" in given or self.draft_vocabulary != vocabulary:
            self.lm_head = nn.Linear(width, self.draft_vocabulary, bias=False, device="meta")
        _check_tensors(given, self.state_dict())
        if self.draft_vocabulary != vocabulary:
            self.target_tokens = _target_tokens(offsets, self.draft_vocabulary, vocabulary).to(
                like.device
            )
        self.load_state_dict({name: each.to(like) for name, each in given.items()}, assign=True)
        self.requires_grad_(False).eval()
        row = like.new_zeros(1, self.config.num_key_value_heads, 1, self.config.head_dim)
        self.cached = [(row, row)] * len(self.windows)

    def embed(self, tokens: Tensor) -> Tensor:
        module: Any = getattr(self, "embed_tokens", self._lent[0])
        if module.weight.is_meta:  # Its hook fetches the weights, and gives the device.
            embedded: Tensor = module(tokens).to(tokens.device)
            scale = 1 if self.scales_embeddings else getattr(module, "embed_scale", 1)
            return embedded / scale
        plain = partial(nn.functional.embedding, weight=module.weight)
        embed: Callable[[Tensor], Tensor] = module if self.scales_embeddings else plain
        return embed(tokens.to(module.weight.device)).to(tokens.device)

    def unembed(self, hidden: Tensor) -> Tensor:
        logits: Tensor = getattr(self, "lm_head", self._lent[1])(hidden)
        return logits


def _layer_config(settings: Settings, kind: Any) -> Any:
    for name in ("hidden_size", "intermediate_size", "num_attention_heads", "vocab_size"):
        settings.get(name, int)
    if not 1 <= (layers := settings.get("num_hidden_layers", int)) <= MOST_LAYERS:
        raise ValueError(f"its num_hidden_layers must be in 1..{MOST_LAYERS}, got {layers}")
    kinds = settings.get("layer_types", list, [])
    if odd := [each for each in kinds if each not in ("full_attention", "sliding_attention")]:
        raise ValueError(f"treespec has no head with a layer of type {odd[0]!r}")
    try:
        config = kind(
            **{k: v for k, v in settings.values.items() if k not in ("model_type", "auto_map")}
        )
    except Exception as error:  # transformers' validation has error classes of its own.
        raise ValueError(f"transformers refuses its config: {error}") from error
    rope = config.rope_parameters
    if "rope_theta" not in rope or rope.get("partial_rotary_factor") not in (None, 1):
        raise ValueError(f"treespec has no head with the rotary embedding {rope}")
    use_sdpa(config)
    return config


def _renamed(name: str) -> str:
    old = next((each for each in RENAMED if name.startswith(each)), "")
    return RENAMED.get(old, "") + name.removeprefix(old)


def _check_tensors(given: dict[str, Tensor], wanted: dict[str, Tensor]) -> None:
    missing, unknown = wanted.keys() - given.keys(), given.keys() - wanted.keys()
    for what, names in ("lacks the", missing), ("has unknown", unknown):
        if names:
            more = f" and {len(names) - 5} more" * (len(names) > 5)
            raise ValueError(f"it {what} tensors {', '.join(sorted(names)[:5])}{more}")
    for name, tensor in given.items():
        if tensor.shape != wanted[name].shape:
            raise ValueError(
                f"its {name} has shape {tuple(tensor.shape)}, where its config and the target "
                f"need {tuple(wanted[name].shape)}"
            )
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise ValueError(f"its {name} is quantised, as {tensor.dtype}")


def _target_tokens(offsets: Tensor | None, size: int, vocabulary: int) -> Tensor:
    if offsets is None or offsets.shape != (size,) or offsets.is_floating_point():
        raise ValueError(f"its vocabulary of {size} needs an integer tensor d2t of that length")
    tokens = torch.arange(size, device=offsets.device) + offsets
    if tokens.min() < 0 or tokens.max() >= vocabulary:
        raise ValueError(f"its d2t names tokens outside the target's {vocabulary}")
    return tokens
