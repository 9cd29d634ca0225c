"""Loading a drafter for the model that SGLang runs, and having SGLang capture what it reads."""

from typing import Any

import torch
from sglang.srt.runtime_context import get_context
from torch import Tensor, nn
from transformers.models.gemma3.modeling_gemma3 import Gemma3TextScaledWordEmbedding

from treespec.drafters._drafters import Merged
from treespec.heads._checkpoint import Checkpoint
from treespec.heads._head import TargetParts
from treespec.heads._loading import build, has_head, naming, read_head, read_table
from treespec.integrations._pooled_head import PooledHead
from treespec.integrations.sglang._algorithm import check_for_head
from treespec.targets._transformers import BeforeFinalNorm


def load(server_args: Any, runner: Any, ranks: Any) -> tuple[Merged | None, PooledHead | None]:
    """The primed table and the head. Every rank must call it, and only the first gets them."""
    name, config = server_args.speculative_draft_model_path, runner.model_config
    table = head = None
    with naming(name), torch.no_grad():
        checkpoint = Checkpoint(name, server_args.speculative_draft_model_revision)
        if ranks.is_first_rank:
            table = read_table(checkpoint, config.model_path, config.vocab_size)
        if not ranks.broadcast_object(ranks.is_first_rank and has_head(checkpoint)):
            return table, None
        check_for_head(server_args)
        target = _parts_of(runner, ranks)
        if ranks.is_first_rank:
            head = PooledHead(build(read_head(checkpoint, target)))
            _check_layers(head.layers, target.config)
    _capture(runner, ranks.broadcast_object(head and [*map(int, head.layers)]))
    return table, head


def _parts_of(runner: Any, ranks: Any) -> TargetParts:
    model, config = runner.model, runner.model_config.hf_text_config
    for method in ("get_embed_and_head", "set_dflash_layers_to_capture"):
        if not hasattr(model, method):
            raise ValueError(f"SGLang's {type(model).__name__} has no {method}, which a head needs")
    first, last = (_whole(each, config, ranks) for each in model.get_embed_and_head())
    modules = (each for each in model.modules() if hasattr(each, "embed_scale"))
    scale = float(getattr(next(modules, None), "embed_scale", 1))
    with torch.device("meta"):
        embedding: Any = Gemma3TextScaledWordEmbedding(*first.shape, 0)
        unembedding = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
    embedding.weight, embedding.embed_scale = first, torch.tensor(scale, device=first.device)
    unembedding.weight = last
    return TargetParts(config, embedding, unembedding, first.device, first.dtype)


def _whole(shard: Tensor, config: Any, ranks: Any) -> nn.Parameter:
    """Each rank has a run of the vocabulary's rows, and the last ones are padding."""
    is_plain = shard.is_floating_point() and shard.element_size() > 1
    if not is_plain or shard.shape[1:] != (config.hidden_size,):
        raise ValueError("the target's embedding or last layer is quantised, so no head can use it")
    if len(shard) < config.vocab_size:
        shards = [torch.empty_like(shard) for _ in range(ranks.world_size)]
        torch.distributed.all_gather(shards, shard.data, ranks.device_group)
        shard = torch.cat(shards)
    return nn.Parameter(shard.data[: config.vocab_size], requires_grad=False)


def _check_layers(layers: list[int], config: Any) -> None:
    """SGLang captures the inputs of layers, and only for gpt-oss also that of the final norm."""
    is_given = config.model_type == "gpt_oss" and isinstance(layers[-1], BeforeFinalNorm)
    if layers[-1] == config.num_hidden_layers and not is_given:
        raise ValueError("it reads the last layer's output, which SGLang does not capture")


def _capture(runner: Any, layers: list[int]) -> None:
    runner.spec_aux_config.dflash_use_aux_hidden_state = True
    runner.spec_aux_config.dflash_target_layer_ids = [each - 1 for each in layers]
    # Every pass and CUDA graph then keeps them. Clients still cannot ask for them, as the process
    # that checks requests keeps its own setting.
    get_context().override("treespec", return_hidden_states_mode="full")
