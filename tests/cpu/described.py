"""Small models of the families whose whole pass runs in C, with sizes that fill no vector."""

import peft
import torch

from tests.hf import tiny

ODD = {"vocab_size": 101, "hidden_size": 42, "intermediate_size": 75, "head_dim": 14}
ODD |= {"num_attention_heads": 3, "num_key_value_heads": 1, "initializer_range": 0.15}
WINDOWS = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 19}
EXPERTS |= {"experts_implementation": "eager"}  # torch's grouped product refuses odd sizes.
DELTA_RULE = {"linear_key_head_dim": 10, "linear_value_head_dim": 18, "linear_num_key_heads": 2}
DELTA_RULE |= {"linear_num_value_heads": 4, "layer_types": ["linear_attention", "full_attention"]}
DESCRIBED = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 7},
    "qwen2": {"use_sliding_window": True, **WINDOWS},
    "qwen3": {"use_sliding_window": True, **WINDOWS},
    "gemma2": {"attention": "eager", "attn_logit_softcapping": 2.0, **WINDOWS},
    "gemma3_text": {"final_logit_softcapping": 3.0, **WINDOWS},
    "smollm3": {"no_rope_layers": [1, 0]},
    "phi3": {"sliding_window": 7, "partial_rotary_factor": 0.6},
    "olmo2": {},
    "olmo3": WINDOWS,
    "granite": {"embedding_multiplier": 3.0, "residual_multiplier": 0.7, "logits_scaling": 0.6},
    "qwen3_moe": EXPERTS,
    "mixtral": {"num_local_experts": 5, "experts_implementation": "eager"},
    "qwen3_5_text": DELTA_RULE | {"head_dim": 32},
    "lora": {},
}
FAMILIES = DESCRIBED | {"gpt2": {"n_inner": 75, "n_positions": 128}}


def small(family, dtype=torch.float32):
    if family != "lora":
        return tiny.build(family, **ODD | FAMILIES[family]).to(dtype)
    config = peft.LoraConfig(r=5, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(small("qwen3", dtype), config).eval()
