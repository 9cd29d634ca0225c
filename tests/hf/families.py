"""Any of transformers' model types, shrunk and random, and a drafter that tests its branches."""

import copy
from functools import cache

import torch
import transformers as hf

from tests.hf.comparing import compare
from tests.hf.tiny import varied
from treespec.drafters import Draft

VOCABULARY = 96
ROUNDING = 5e-3  # These models amplify rounding errors. Their logits spread by about 2.
# Maps each small value to the config fields that are set to it.
SMALL = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input decoder_vocab_size",
    128: "mamba_d_ssm",
    64: """hidden_size d_model n_embd word_embed_proj_dim intermediate_size ffn_dim ffn_hidden_size
        n_inner d_ff decoder_ffn_dim encoder_ffn_dim intermediate_size_mlp dense_intermediate_size
        out_hidden_size""",
    32: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        moe_shared_expert_intermediate_size""",
    16: """head_dim global_head_dim d_kv kv_lora_rank q_lora_rank v_head_dim index_head_dim
        linear_key_head_dim linear_value_head_dim mamba_d_head mamba_head_dim mamba_chunk_size
        chunk_size""",
    12: "sliding_window attention_chunk_size window_size index_topk indexer_budget",
    8: """rotary_dim qk_rope_head_dim qk_nope_head_dim hidden_size_per_layer_input laurel_rank
        mamba_n_heads mamba_num_heads mamba_d_state ssm_state_size""",
    4: """num_hidden_layers n_layer num_layers num_decoder_layers num_attention_heads n_head
        num_heads decoder_attention_heads encoder_attention_heads num_experts num_local_experts
        n_routed_experts linear_num_value_heads""",
    2: """decoder_layers encoder_layers num_key_value_heads num_experts_per_tok index_n_heads
        indexer_n_heads linear_num_key_heads""",
    1: "n_group topk_group n_groups first_k_dense_replace depth",
    0.3: "initializer_range init_std",
}
SMALL = {name: value for value, names in SMALL.items() for name in names.split()}
SHARED_KV = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
CONVOLUTIONS = {"layer_types": ["conv", "full_attention"] * 2}
ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
# Settings for particular model types, which the generic shrinking cannot work out.
SETTINGS = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "deepseek_v4": {"initializer_range": 0.29},  # At 0.3, two logits are within 3e-6 of a tie.
    "gemma3n_text": SHARED_KV,
    "gemma4_text": SHARED_KV,
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": CONVOLUTIONS,
    "lfm2_moe": CONVOLUTIONS,
    "mamba2": {"num_heads": 8, "n_groups": 2},
    "nemotron_h": {"n_groups": 2},
    "nemotron": {"num_key_value_heads": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "kimi_linear": {"num_experts_per_tok": 2, "linear_head_dim": 16, "linear_num_heads": 4},
    "reformer": {"is_decoder": True, "axial_pos_embds": False},
    "xmod": {"default_language": "en_XX"},
    **{
        name: {"decoder_start_token_id": 0}
        for name in ("t5", "longt5", "marian", "switch_transformers")
    },
    "xlm": {"emb_dim": 64, "n_layers": 2, "n_heads": 4, "mask_token_id": 1},
    **{name: {"head_dim": 16} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    **{
        name: {"text_config": {"rope_parameters": ROPE}}
        for name in ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "glm4v", "glm_ocr", "paddleocr_vl")
    },
}
HYBRIDS = "qwen3_5_text qwen3_5_moe_text qwen3_next olmo_hybrid nemotron_h falcon_h1 lfm2"
HYBRIDS = [*HYBRIDS.split(), "granitemoehybrid"]
BY_CHAINS = ["t5", "bart", "qwen4_text", "deepseek_v32", "glm_moe_dsa"]
BY_TREES = """llama qwen2 qwen3 qwen3_moe mistral mixtral phi3 olmo3 smollm3 granite gpt_oss
    glm4_moe deepseek_v3 minimax_m2 gemma2 gemma3_text gemma4_text gemma3n_text llama4_text gemma3
    gemma4 mistral3 llava qwen2_5_vl qwen3_vl"""
BY_TREES = BY_TREES.split() + HYBRIDS


def shrunk(config, changes):
    fields, layers = config.to_dict(), getattr(config, "num_hidden_layers", None) or 0
    small = {k: SMALL[k] for k, v in fields.items() if k in SMALL and type(v) in (int, float)}
    if "kv_lora_rank" in small:
        small.pop("head_dim", None)
        small["num_key_value_heads"] = 4
    for name, value in fields.items():
        if isinstance(value, list) and len(value) == layers > 4:  # Keep a layer of every kind.
            kinds = [each for at, each in enumerate(value) if each not in value[:at]]
            small[name] = [64] * 4 if name == "intermediate_size" else (kinds[:1] * 4 + kinds)[-4:]
        elif name in ("pad_token_id", "bos_token_id", "eos_token_id") and value is not None:
            small[name] = int(name != "pad_token_id")
        # With tied embeddings, a random model repeats one token.
        elif name == "tie_word_embeddings":
            small[name] = False
    small |= changes
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            small[name] = {"model_type": part.model_type} | shrunk(part, changes.get(name, {}))
    return small


def build(kind, attention=None, **changes):
    settings = shrunk(hf.AutoConfig.for_model(kind), SETTINGS.get(kind, {}) | changes)
    config = hf.AutoConfig.for_model(kind, **settings)
    autos = [hf.AutoModelForCausalLM, hf.AutoModelForImageTextToText, hf.AutoModelForSeq2SeqLM]
    autos = autos[::-1] if config.is_encoder_decoder else autos
    auto = next(each for each in autos if type(config) in each._model_mapping)
    with torch.device("meta"):
        if auto.from_config(copy.deepcopy(config)).num_parameters() > 6e7:
            raise MemoryError("its config did not shrink")
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32, attn_implementation=attention).eval()
    model.generation_config.update(eos_token_id=None, forced_eos_token_id=None, pad_token_id=0)
    return varied(model)


model = cache(build)


def prompt(batch, length):
    """Every request but the first is padded."""
    ids = torch.randint(3, VOCABULARY, (batch, length), generator=torch.manual_seed(length))
    ids[1:, :3] = 0
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


class Decoys:
    """A drafter that knows the true texts. It drafts 1 to 4 true tokens, and then wrong ones.

    With `branches`, each true token comes after two wrong siblings, one of which has a longer and
    likelier chain below it. So a loop that takes only chains gets no true token.
    """

    def __init__(self, texts, branches=True):
        self.texts, self.branches, self.started = texts.tolist(), branches, 0

    def start(self, prompt):
        request = copy.copy(self)
        request.future, request.turn = self.texts[self.started][1:], self.started
        self.started += 1
        return request

    def propose(self, nodes):
        tokens, parents, logprobs = [0], [0], [0.0]

        def add(parent, token, logprob=-0.5):
            tokens.append(token % VOCABULARY), parents.append(parent), logprobs.append(logprob)
            return len(tokens) - 1

        row, depth = 0, 1 + (self.turn + 2) % 4
        for at, token in enumerate(self.future[:depth]):
            if self.branches:
                add(row, token + 2, -2)
                wrong = add(row, token + 1, -0.01)
                for _ in range(5 * (at == 0)):
                    wrong = add(wrong, token, -0.01)
            row = add(row, token, -1 if self.branches else -0.01)
        for token in self.future[depth : depth + 2]:
            row = add(row, token + 1)
        return Draft(tokens, parents, logprobs)

    def update(self, tree, accepted, logits):
        self.future, self.turn = self.future[accepted.counts :], self.turn + 1


def check(model, inputs, method="tree", new_tokens=30, own=(), **options):
    """Asserts that the output is plain decoding's, and that about half or more of it was
    drafted.
    """
    stats, _ = compare(
        model,
        inputs,
        lambda: copy.deepcopy(options),
        new_tokens,
        lambda texts: Decoys(texts, method == "tree"),
        nodes=20,
        atol=ROUNDING,
        drafts=method != "plain",
        **dict(own),
    )
    assert stats.method == method, stats.reason
    assert stats.drafted >= 0.4 * stats.tokens if method != "plain" else stats.drafted == 0
    return stats


def check_calls(model, method):
    """Checks prompts shorter and longer than a window, and a padded batch in and out of
    lockstep.
    """
    for batch, length in (1, 7), (1, 25), (2, 15):
        check(model, prompt(batch, length), method, 24, output_logits=True)
    if method == "tree":
        check(model, prompt(3, 9), method, 24)
