"""Writes a GGUF of a SmolLM2 model, as llama.cpp's converter would: ``python -m bench.gguf_files``.

It needs the packages `gguf` and `llama-cpp-python`, whose own quantiser makes the quantised kinds.
"""

import argparse
import json
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file

FOLDER = Path(__file__).parents[1] / "build" / "gguf"
FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16}


def gguf_file(name, kind, folder=FOLDER):
    """The path of the model's GGUF, which is written unless it exists.

    `kind` is "F32", "BF16", or one of llama.cpp's quantisations, such as "Q4_0" or "Q4_K_M".
    """
    path = Path(folder, f"{Path(name).name}-{kind}.gguf")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder) as work:  # An interrupted run leaves no half file.
            made = Path(work, "made.gguf")
            if kind in FLOATS:
                convert(name, kind, made)
            else:
                quantise(gguf_file(name, "BF16", folder), kind, made)
            made.replace(path)
    return str(path)


def quantise(source, kind, target):
    import llama_cpp

    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama_cpp.llama_model_quantize(source.encode(), bytes(target), options):
        raise RuntimeError(f"llama.cpp could not quantise {source} to {kind}")


def convert(name, kind, target):
    import gguf

    source = Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors"]))
    config = json.loads((source / "config.json").read_text())
    heads = {"attn_q": config["num_attention_heads"], "attn_k": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_name(name)
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if kind == "F32" else f"MOSTLY_{kind}"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["attn_q"])
    writer.add_head_count_kv(heads["attn_k"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    add_tokenizer(writer, source, config)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for key, weight in load_file(source / "model.safetensors").items():
        key = names.get_name(key, try_suffixes=[".weight"])
        if count := heads.get(key.split(".")[-2]):
            # llama.cpp's RoPE rotates neighbouring pairs, and transformers' the two halves.
            weight = weight.unflatten(0, (count, 2, -1)).transpose(1, 2).flatten(0, 2)
        if weight.ndim == 1 or kind == "F32":
            writer.add_tensor(key, weight.float().numpy())
        else:
            raw = weight.to(FLOATS[kind]).view(torch.uint8).numpy()
            writer.add_tensor(key, raw, raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def add_tokenizer(writer, source, config):
    from gguf import SpecialVocab, TokenType

    tokenizer = json.loads((source / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    special = {each["id"] for each in tokenizer["added_tokens"] if each["special"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types(
        [
            TokenType.CONTROL if token in special else TokenType.NORMAL
            for token in range(config["vocab_size"])
        ]
    )
    SpecialVocab(source, load_merges=True).add_to_gguf(writer)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="such as HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("kind", help="F32, BF16, Q4_0, Q4_K_M and so on")
    print(gguf_file(*vars(parser.parse_args()).values()))
