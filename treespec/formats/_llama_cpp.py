"""llama.cpp's batch. It takes no mask: a row sees the rows that share a sequence with it."""

from typing import Any

import numpy as np

from treespec.core._arrays import read_integers
from treespec.core._masks import position_ids
from treespec.core._tree import Tree
from treespec.formats._results import LlamaCppBatch

MAX_SEQUENCES = 256  # LLAMA_MAX_SEQ
MAX_INT32 = 2**31 - 1


def to_llama_cpp(tree: Tree, past: Any) -> LlamaCppBatch:
    """The entries of a llama.cpp batch that verifies the tree, with a sequence for each leaf.

    Request b's `past` tokens must be in sequence b. The fields are lists, as llama.cpp takes a
    batch one entry at a time. On CUDA this waits for the device.

    >>> batch = to_llama_cpp(Tree([5, 10, 20, 11, 21], [0, 0, 1, 0, 1]), past=8)
    >>> batch.positions, batch.seq_ids
    ([8, 9, 10, 9, 10], [[0, 1, 2], [0, 2], [0], [1], [2]])
    """
    if not isinstance(tree, Tree):
        raise TypeError(f"tree must be a Tree, got {type(tree).__name__}")
    try:
        positions = _flat(position_ids(tree, past))
    except (TypeError, ValueError) as error:
        raise type(error)(str(error).replace("position", "past", 1)) from None
    tokens, parents, width = _flat(tree.tokens), _flat(tree.parents), tree.width
    for name, values in ("past + depth", positions), ("tree.tokens", tokens):
        if max(values, default=0) > MAX_INT32:
            raise ValueError(f"{name} must fit in llama.cpp's int32, got {max(values)}")

    requests = len(tokens) // width
    _check_sequences(requests)
    seq_ids: list[list[int]] = []
    copies: list[tuple[int, int]] = []
    for request in range(requests):
        own = parents[request * width : (request + 1) * width]
        below, has_child = [[request]], set()
        for row, parent in enumerate(own[1:], 1):
            is_real = 0 <= parent < row
            # A row's first child continues its sequence, so the likeliest path needs no copy.
            if is_real and parent not in has_child:
                has_child.add(parent)
                below.append([below[parent][0]])
                continue
            sequence = requests + len(copies)
            _check_sequences(sequence + 1)
            copies.append((request, sequence))
            below.append([sequence])
            ancestor = row
            while 0 <= own[ancestor] < ancestor:
                ancestor = own[ancestor]
                below[ancestor].append(sequence)
        seq_ids += below
    return LlamaCppBatch(tokens, positions, seq_ids, copies, [ids[0] for ids in seq_ids])


def _flat(array: Any) -> list[int]:
    on_host = array if isinstance(array, np.ndarray) else read_integers(array, "tree")
    values: list[int] = on_host.ravel().tolist()
    return values


def _check_sequences(count: int) -> None:
    if count > MAX_SEQUENCES:
        raise ValueError(
            f"tree must have at most {MAX_SEQUENCES} leaves and padding rows in all, as llama.cpp "
            "has no more sequences"
        )
