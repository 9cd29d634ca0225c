"""Tree attention in Triton. Lengths are read on the device, so one CUDA graph serves any length.

A program handles a tile of one request's rows, with the query heads of one KV head folded into the
rows. It covers only one split of the request's keys, so that even one request fills the GPU. A
second kernel merges the splits.
"""

# Triton reads annotations as the kernel's types, so tensor parameters have none.
# mypy: allow-untyped-defs, allow-untyped-decorators

import torch
import triton
import triton.language as tl
from torch import Tensor

from treespec.ops._layout import Layout, Scoring

PROGRAMS = 256  # about two for each multiprocessor of a large card
MAX_SPLITS = 32
LOWEST = tl.constexpr(-1e30)  # finite, so that a split with no visible key gives no NaN


# Do not specialise on sizes that change from call to call, or each would compile a new kernel.
@triton.jit(do_not_specialize=["mask_request", "width", "size", "slots", "window"])
def attend_split(
    query, keys, values, starts, pasts, firsts, depths, tree_mask, key_mask, parts, log_sums,
    query_row, query_head, key_request, key_head, key_slot, value_request, value_head, value_slot,
    mask_request, width, size, slots, window, scale, softcap,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    DIM: tl.constexpr, TILE: tl.constexpr, BLOCK: tl.constexpr, SPLITS: tl.constexpr,
    WINDOWED: tl.constexpr, CAPPED: tl.constexpr, PADDED: tl.constexpr,
):  # fmt: skip
    request = (tl.program_id(0) // KV_HEADS).to(tl.int64)
    kv_head = (tl.program_id(0) % KV_HEADS).to(tl.int64)
    tile, split = tl.program_id(1), tl.program_id(2)
    start = tl.load(starts + request)
    rows = (tl.load(starts + request + 1) - start).to(tl.int32)
    if tile * TILE >= rows * GROUP:
        return

    folded, dim = tile * TILE + tl.arange(0, TILE), tl.arange(0, DIM)
    row, head = folded // GROUP, kv_head * GROUP + folded % GROUP
    real = row < rows
    q_rows = query + (start + row) * query_row + head * query_head
    q = tl.load(q_rows[:, None] + dim[None, :], real[:, None] & (dim < KEY_DIM)[None, :], 0.0)

    past = tl.load(pasts + request).to(tl.int32)
    first = tl.maximum(tl.minimum(tl.load(firsts + request).to(tl.int32), past), 0)
    if WINDOWED:
        first = tl.maximum(first, past - window + 1)
        oldest = past - window + 1 + tl.load(depths + request * width + row, real, 0).to(tl.int32)
    last = tl.minimum(past + rows + (size - width), slots)
    length = tl.cdiv(tl.cdiv(last - first, SPLITS), BLOCK) * BLOCK
    low = first + split * length
    high = tl.minimum(low + length, last)
    keys += request * key_request + kv_head * key_head
    values += request * value_request + kv_head * value_head
    mask_rows = tree_mask + (request * width + row) * size

    top = tl.full([TILE], LOWEST, tl.float32)
    total = tl.zeros([TILE], tl.float32)
    mixed = tl.zeros([TILE, DIM], tl.float32)
    for block in range(low, high, BLOCK):
        slot = block + tl.arange(0, BLOCK)
        valid, cached, line = slot < high, slot < past, slot.to(tl.int64)[:, None]
        k = tl.load(keys + line * key_slot + dim, valid[:, None] & (dim < KEY_DIM), 0.0)
        v = tl.load(values + line * value_slot + dim, valid[:, None] & (dim < VALUE_DIM), 0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        if CAPPED:
            scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)  # tanh
        context = valid & cached
        if PADDED:
            context &= tl.load(key_mask + request * mask_request + slot, context, 0.0) == 0
        seen = real[:, None] & context[None, :]
        if WINDOWED:
            seen &= slot[None, :] >= oldest[:, None]
        # The tree mask is loaded for every block. With the load under an `if`, Triton fails to
        # compile the float32 kernel with a key mask.
        drafted = real[:, None] & (valid & ~cached)[None, :]
        seen |= tl.load(mask_rows[:, None] + (slot - past)[None, :], drafted, -1.0) == 0
        scores = tl.where(seen, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        total = total * decay + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * decay[:, None], input_precision="ieee")
        top = new_top

    part = ((start + row) * (KV_HEADS * GROUP) + head) * SPLITS + split
    total = tl.maximum(total, 1.0)  # Avoids 0 / 0. With any visible key, total >= 1 already.
    inside = real[:, None] & (dim < VALUE_DIM)[None, :]
    tl.store(parts + part[:, None] * VALUE_DIM + dim[None, :], mixed / total[:, None], inside)
    tl.store(log_sums + part, top + tl.log(total), real)


@triton.jit(do_not_specialize=["requests"])
def merge_splits(
    parts, log_sums, starts, sinks, out, requests,
    HEADS: tl.constexpr, VALUE_DIM: tl.constexpr, DIM: tl.constexpr, SPLITS: tl.constexpr,
    HAS_SINKS: tl.constexpr,
):  # fmt: skip
    line, dim = tl.program_id(0).to(tl.int64), tl.arange(0, DIM)
    part = line * SPLITS + tl.arange(0, SPLITS)
    real = part < tl.load(starts + requests) * HEADS * SPLITS
    sums = tl.load(log_sums + part, real, 0.0)
    top = tl.max(sums, 0)
    weights = tl.exp(sums - top)
    total = tl.sum(weights, 0)
    if HAS_SINKS:
        total += tl.exp(tl.load(sinks + line % HEADS).to(tl.float32) - top)
    inside = real[:, None] & (dim < VALUE_DIM)[None, :]
    splits = tl.load(parts + part[:, None] * VALUE_DIM + dim[None, :], inside, 0.0)
    mixed = tl.sum(splits * weights[:, None], 0) / total
    tl.store(out + line * VALUE_DIM + dim, mixed.to(out.dtype.element_ty), dim < VALUE_DIM)


def capability_of(device: torch.device) -> int:
    """The compute capability, such as 90. Triton's interpreter, on the CPU, counts as 90."""
    major, minor = torch.cuda.get_device_capability(device) if device.type == "cuda" else (9, 0)
    return 10 * major + minor


def attend(query: Tensor, keys: Tensor, values: Tensor, layout: Layout, scoring: Scoring) -> Tensor:
    (rows, heads, key_dim), (requests, kv_heads, slots, value_dim) = query.shape, values.shape
    (_, width, size), group = layout.tree_mask.shape, heads // kv_heads
    dim = max(16, triton.next_power_of_2(max(key_dim, value_dim)))
    # Larger heads use smaller tiles, to fit in the shared memory of every GPU. A T4 has the least
    # shared memory, and its matrix products widen half precision to four bytes there.
    is_small = capability_of(query.device) < 80
    block = max(16, min(64, 2**14 // (dim * (8 if is_small else query.element_size()))))
    tile = max(16, min(block, triton.next_power_of_2(width * group)))
    tiles = triton.cdiv(width * group, tile)
    busy = kv_heads * max(requests, triton.cdiv(rows * group, tile))
    splits = min(MAX_SPLITS, triton.next_power_of_2(triton.cdiv(PROGRAMS, busy)))

    out = query.new_empty(rows, heads, value_dim)
    parts = query.new_empty(rows, heads, splits, value_dim, dtype=torch.float32)
    log_sums = query.new_empty(rows, heads, splits, dtype=torch.float32)
    key_mask = layout.tree_mask if layout.key_mask is None else layout.key_mask
    sinks = query if scoring.sinks is None else scoring.sinks.contiguous()
    attend_split[requests * kv_heads, tiles, splits](
        query, keys, values, *layout[:5], key_mask, parts, log_sums,
        *query.stride()[:2], *keys.stride()[:3], *values.stride()[:3], key_mask.stride(0),
        width, size, slots, layout.window or 0, scoring.scale, scoring.softcap or 0.0,
        kv_heads, group, key_dim, value_dim, dim, tile, block, splits,
        layout.window is not None, scoring.softcap is not None, layout.key_mask is not None,
        num_warps=4, num_stages=1 if is_small or dim > 256 else 2,
    )  # fmt: skip
    merge_splits[(rows * heads,)](
        parts, log_sums, layout.starts, sinks, out, requests,
        heads, value_dim, dim, splits, scoring.sinks is not None, num_warps=2,
    )  # fmt: skip
    return out
