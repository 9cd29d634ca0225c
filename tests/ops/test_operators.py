"""The core's functions as torch operators: equal to the core, compiled whole, and well declared."""

import inspect

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import treespec as ts
from tests.hardening.calls import valid_calls
from treespec import ops

NAMES = [name for name in ops.__all__ if name[0].islower() and name != "tree_attention"]


def as_tensors(value):
    if isinstance(value, ts.Tree):
        return ops.Tree(torch.tensor(value.tokens), torch.tensor(value.parents))
    if isinstance(value, ts.Accepted):
        return ops.Accepted(*map(torch.tensor, (value.rows, value.tokens, value.counts)))
    return torch.tensor(value) if isinstance(value, np.ndarray) else value


def lists(result):
    if isinstance(result, ts.Tree | ops.Tree):
        return lists((result.tokens, result.parents, result.depths, result.sizes))
    if isinstance(result, ts.Accepted | ops.Accepted):
        return [*lists((result.rows, result.tokens, result.counts)), result.tolist()]
    if isinstance(result, tuple):
        return [lists(each) for each in result]
    return str(result.dtype).removeprefix("torch."), result.tolist()


def both_sides(name, batched=True):
    """What the core gives, and the same arguments as tensors."""
    core, given = valid_calls()[name]
    if not batched:
        arrays = np.ndarray | ts.Tree | ts.Accepted
        given = {key: each[1] if isinstance(each, arrays) else each for key, each in given.items()}
        given = {
            key: each.item() if np.isscalar(each) and hasattr(each, "item") else each
            for key, each in given.items()
        }
        given |= {"truncate": {"end_tokens": [2]}, "compact_kv": {"axis": 0}}.get(name, {})
        given |= {"axis": 0, "slots": np.arange(5)} if name == "compact_paged_kv" else {}
    tensors = {key: as_tensors(each) for key, each in given.items()}
    result = core(**given)
    return lists(given["cache"] if result is None else result), tensors


def outcome(function, given):
    result = function(**given)
    return lists(given["cache"] if result is None else result)


@pytest.mark.parametrize("name", NAMES)
def test_it_has_the_cores_arguments(name):
    ours, cores = (inspect.signature(getattr(each, name)).parameters.values() for each in (ops, ts))
    assert [(p.name, p.kind, p.default) for p in ours] == [
        (p.name, p.kind, p.default) for p in cores
    ]


@pytest.mark.parametrize("batched", [True, False])
@pytest.mark.parametrize("name", NAMES)
def test_it_equals_the_core_eagerly_and_compiled(name, batched):
    expected, given = both_sides(name, batched)
    assert outcome(getattr(ops, name), given) == expected
    compiled = torch.compile(getattr(ops, name), fullgraph=True, backend="aot_eager")
    assert outcome(compiled, both_sides(name, batched)[1]) == expected


@pytest.mark.parametrize("name", [name for name in NAMES if "compact" not in name])
def test_out_is_filled_and_returned(name):
    expected, given = both_sides(name)
    out = getattr(ops, name)(**given)
    for part in out if isinstance(out, tuple) else [out]:
        for field in [part] if isinstance(part, torch.Tensor) else vars(part).values():
            field.zero_()
    assert getattr(ops, name)(**given | {"out": out}) is out
    assert lists(out) == expected
    with pytest.raises((TypeError, ValueError), match="out must"):
        getattr(ops, name)(**given | {"out": torch.zeros(1, dtype=torch.long)})


class Noting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "treespec":
            self.calls.append((op, tree_map_only(torch.Tensor, torch.clone, args)))
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("name", NAMES)
def test_opcheck(name):
    given = both_sides(name)[1]
    with Noting() as noted:
        getattr(ops, name)(**given)
    ((operator, arguments),) = noted.calls
    assert operator.name() == f"treespec::{name}"
    assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


def test_a_step_is_not_compiled_again_for_each_length_or_batch():
    def step(tree, logits, cache, past):
        mask = ops.attention_mask(tree, past)
        accepted = ops.accept_sampled(tree, logits, seed=2**64 - 1, position=past, top_k=-1)
        ops.compact_kv([cache], accepted, past)
        return mask, accepted

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(step, fullgraph=True, backend=counter, dynamic=True)
    counts = set()
    for batch, past in (2, 8), (4, 9), (5, 6):
        tree = ops.Tree.stack([ops.Tree(torch.tensor([0, 1, 2]), torch.tensor([0, 0, 0]))] * batch)
        logits, cache = torch.randn(batch * 3, 7), torch.randn(batch, 13, 11)
        core, expected = ts.Tree(tree.tokens, tree.parents), cache.clone()
        accepted = ts.accept_sampled(core, logits, seed=2**64 - 1, position=past)
        ts.compact_kv(expected, accepted, past)
        assert lists(compiled(tree, logits, cache, past)) == lists(
            (ts.attention_mask(core, past), accepted)
        )
        assert torch.equal(cache, expected)
        counts.add(counter.frame_count)
    assert len(counts) == 1


def test_indexing_and_stacking_follow_the_core():
    trees = [ts.Tree([5], [0]), ts.Tree([6, 7, 8], [0, 0, 1])]
    expected, found = (
        ts.Tree.stack(trees, width=4),
        ops.Tree.stack([*map(as_tensors, trees)], width=4),
    )
    path = ts.accept(expected, expected.tokens + 1)
    for index in slice(None), 1, slice(1, 2):
        assert lists((found[index], as_tensors(path)[index])) == lists(
            (expected[index], path[index])
        )


@pytest.mark.parametrize(
    ("name", "changes", "error", "cause"),
    [
        ("accept_sampled", {"seed": -1}, ValueError, "seed must be in 0"),
        ("accept_sampled", {"seed": 2**64}, ValueError, "seed must fit"),
        ("accept_sampled", {"top_p": "0.9"}, TypeError, "top_p must be a number"),
        ("accept_sampled", {"top_p": 2.0}, ValueError, "top_p must be above 0"),
        ("accept", {"tree": [0]}, TypeError, "tree must be a Tree"),
        ("accept", {"target_tokens": np.zeros((2, 5), int)}, TypeError, "must be a torch tensor"),
        ("pack_beams", {"width": "fit"}, TypeError, "width must be an integer"),
        ("attention_mask", {"length": None}, ValueError, "unless length is given"),
    ],
)
def test_bad_arguments_are_named(name, changes, error, cause):
    with pytest.raises(error, match=cause):
        getattr(ops, name)(**both_sides(name)[1] | changes)
