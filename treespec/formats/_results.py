"""The engines' arrays, under the engines' own names. B is the batch and N the verify width."""

from typing import Any, NamedTuple


class SGLangTree(NamedTuple):
    """The inputs of SGLang's verify pass. All but the mask are int64."""

    tree_mask: Any  # flat
    positions: Any  # [B * N]
    retrieve_index: Any  # [B, N]: b * N + row
    retrieve_next_token: Any  # [B, N]: the row's first child, or -1
    retrieve_next_sibling: Any  # [B, N]: the row's next sibling, or -1
    draft_tokens: Any  # [B * N]


class SGLangAccept(NamedTuple):
    """The outputs of SGLang's verify kernels, as int32."""

    predicts: Any  # [B * N]: at each accepted row, the token after it
    accept_index: Any  # [B, steps + 1]: b * N + row, from the root on, then -1
    accept_token_num: Any  # [B]: without the root and the bonus token


class FlashInferMasks(NamedTuple):
    """The masks of FlashInfer's prefill and XQA kernels."""

    custom_mask: Any  # bool, flat
    packed_custom_mask: Any  # uint8, flat: low bit first, and each request starts on a byte
    mask: Any  # uint16 [B, N, 2 * ceil(N / 32)], for XQA


class TrtLlmTree(NamedTuple):
    """The buffers of TensorRT-LLM's tree manager, as int32."""

    spec_dec_packed_mask: Any  # [B, N, ceil(N / 32)]
    spec_dec_position_offsets: Any  # [B, N]
    retrieve_index: Any  # [B, N]: the row itself
    retrieve_next_token: Any  # [B, N]
    retrieve_next_sibling: Any  # [B, N]


class LlamaCppBatch(NamedTuple):
    """The entries of a llama.cpp batch, as lists. Row r of request b is entry b * N + r."""

    tokens: list[int]
    positions: list[int]
    seq_ids: list[list[int]]  # the sequences of all the leaves at or below the row
    copies: list[tuple[int, int]]  # (source, target), for llama_memory_seq_cp before the pass
    keep: list[int]  # the sequence that holds a path which ends at the row


class MedusaBuffers(NamedTuple):
    """Medusa's buffers for one tree of choices."""

    medusa_attn_mask: Any  # float32 [1, 1, N, N], 1 where visible
    tree_indices: Any  # int64 [N]: each row's place among the flattened candidates
    medusa_position_ids: Any  # int64 [N]
    retrieve_indices: Any  # int64 [leaves, depth + 1]: each leaf's path, then -1


class EagleBuffers(NamedTuple):
    """EAGLE's buffers for one tree of choices, shaped as Medusa's."""

    tree_attn_mask: Any
    tree_indices: Any
    tree_position_ids: Any
    retrieve_indices: Any
