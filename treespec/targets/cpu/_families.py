"""How each family's pass differs from Llama's. `_model.py` checks this against its own logits."""

from typing import Literal, NamedTuple


class Family(NamedTuple):
    # The names of a layer's norms: before and after its attention, and before and after its MLP.
    norms: tuple[str, str, str, str] = "input_layernorm", "", "post_attention_layernorm", ""
    norm_offset: float = 0  # is added to a norm's weight
    query_norm: Literal["", "each head", "all heads"] = ""  # and the same for the keys
    windows: Literal["", "every layer", "by layer type"] = ""  # where the mask slides
    rotary_by_type: bool = False  # Each type of layer has its own frequencies.
    skips_rope: bool = False  # in the layers without `use_rope`
    is_fused: bool = False  # One matrix makes queries, keys and values, and one gates and ups.
    gates_attention: bool = False  # Each query head is followed by the gate for its output.
    caps_scores: bool = False
    caps_logits: bool = False
    has_multipliers: bool = False  # for the embeddings, the residuals and the logits
    always_renormalises: bool = False  # the weights of a row's experts


_QWEN = Family(windows="by layer type")
_GEMMA = _QWEN._replace(
    norms=(
        "input_layernorm",
        "post_attention_layernorm",
        "pre_feedforward_layernorm",
        "post_feedforward_layernorm",
    ),
    norm_offset=1,
    caps_logits=True,
)
_OLMO = Family(
    ("", "post_attention_layernorm", "", "post_feedforward_layernorm"), query_norm="all heads"
)
# By the name of the model's class, without "ForCausalLM".
FAMILIES = {
    "Gemma2": _GEMMA._replace(caps_scores=True),
    "Gemma3": _GEMMA._replace(query_norm="each head", rotary_by_type=True),
    "Granite": Family(has_multipliers=True),
    "Llama": Family(),
    "Mistral": Family(windows="every layer"),
    "Mixtral": Family(windows="every layer", always_renormalises=True),
    "Olmo2": _OLMO,
    "Olmo3": _OLMO._replace(windows="by layer type", rotary_by_type=True),
    "Phi3": Family(windows="every layer", is_fused=True),
    "Qwen2": _QWEN,
    "Qwen3": _QWEN._replace(query_norm="each head"),
    "Qwen3Moe": Family(query_norm="each head", windows="every layer"),
    "Qwen3_5": Family(norm_offset=1, query_norm="each head", gates_attention=True),
    "SmolLM3": _QWEN._replace(skips_rope=True),
}
