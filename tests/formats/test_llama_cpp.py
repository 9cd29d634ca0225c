"""`to_llama_cpp` against llama.cpp's rules. tests/examples runs it in the real llama.cpp."""

import numpy as np
import pytest

from tests import plain
from treespec import Tree, formats


@pytest.mark.parametrize("width", [1, 2, 9, 40])
def test_the_sequences_give_each_row_its_ancestors(lib, rng, width):
    tokens, parents = plain.random_trees(rng, 3, width)
    tree, past = lib.tree(tokens, parents), [4, 0, 7]
    batch = formats.to_llama_cpp(tree, lib.array(past))
    assert batch.tokens == lib.numpy(tree.tokens).ravel().tolist()
    assert batch.positions == (lib.numpy(tree.depths) + np.c_[past]).ravel().tolist()
    owners = {request: request for request in range(3)} | {to: by for by, to in batch.copies}
    assert sorted(owners) == list(range(3 + len(batch.copies)))
    assert set(batch.keep) == set(owners)
    for entry, (ids, position) in enumerate(zip(batch.seq_ids, batch.positions, strict=True)):
        request, row = divmod(entry, width)
        ancestors = request * width + np.flatnonzero(plain.attention_mask(parents[request])[row])
        assert batch.keep[entry] in ids
        for sequence in ids:
            # llama.cpp shows a row the cells of its sequence, up to its position.
            seen = [
                other
                for other, own in enumerate(batch.seq_ids)
                if sequence in own and batch.positions[other] <= position
            ]
            assert (owners[sequence], seen) == (request, ancestors.tolist())


def test_a_chain_is_a_plain_batch():
    assert formats.to_llama_cpp(Tree([5, 6, 7], [0, 0, 1]), 3) == (
        [5, 6, 7],
        [3, 4, 5],
        [[0], [0], [0]],
        [],
        [0, 0, 0],
    )


def test_what_llama_cpp_cannot_hold_is_refused():
    assert len(formats.to_llama_cpp(Tree([0] * 257, [0] * 257), 0).copies) == 255
    for tree, past, cause in [
        (Tree([0] * 258, [0] * 258), 0, "at most 256 leaves"),
        (Tree.empty(1, batch=257), 0, "at most 256 leaves"),
        (Tree([0, 1], [0, 0]), 2**31 - 1, r"past \+ depth must fit"),
        (Tree([2**31], [0]), 0, "tokens must fit"),
        (Tree([0], [0]), -1, "past must be in"),
        (Tree.empty(1, batch=2), [1, 2, 3], "past must be a scalar or have shape"),
    ]:
        with pytest.raises(ValueError, match=cause):
            formats.to_llama_cpp(tree, past)
    with pytest.raises(TypeError, match="tree must be a Tree"):
        formats.to_llama_cpp([0], 0)
