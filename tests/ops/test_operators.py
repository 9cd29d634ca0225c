"""The torch operators match the core, compile without graph breaks, and pass opcheck."""

import dataclasses
import inspect
import re

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import treespec as ts
from tests.hardening.calls import valid_calls
from treespec import ops

MODEL_PARTS = "linear", "tree_attention"  # The core has no such functions.
NAMES = [name for name in ops.__all__ if name[0].islower() and name not in MODEL_PARTS]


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
    """Returns the core's result for a valid call, and that call's arguments as tensors."""
    core, given = valid_calls()[name]
    if not batched:
        arrays = np.ndarray | ts.Tree | ts.Accepted
        given = {key: each[1] if isinstance(each, arrays) else each for key, each in given.items()}
        given = {
            key: each.item() if np.isscalar(each) and hasattr(each, "item") else each
            for key, each in given.items()
        }
        given |= {"end_tokens": [2]} if name == "truncate" else {}
        given |= {"axis": 0, "batch_axis": None} if name == "compact_kv" else {}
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


def freed(tensor):
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(0)
    return tensor


def meta(tensor):
    return tensor.to("meta")


def each_changed(value, change):
    """Yields copies of an argument, each with `change` applied to a different tensor in it."""
    if isinstance(value, torch.Tensor):
        yield change(value)
    elif isinstance(value, ops.Tree | ops.Accepted):
        for field, tensor in vars(value).items():
            yield dataclasses.replace(value, **{field: change(tensor)})
    elif isinstance(value, ts.PackedBeams | ts.Pruned):
        for field, part in value._asdict().items():
            yield from (value._replace(**{field: each}) for each in each_changed(part, change))


def all_changed(value, change):
    if isinstance(value, ops.Tree | ops.Accepted):
        return type(value)(*map(change, vars(value).values()))
    return change(value) if isinstance(value, torch.Tensor) else value


@pytest.mark.parametrize("change", [freed, meta])
@pytest.mark.parametrize("name", NAMES)
def test_each_tensor_with_no_memory_is_named(name, change):
    function, given, tried = getattr(ops, name), both_sides(name)[1], 0
    if "out" in given:
        given["out"] = function(**given)
    for key, value in given.items():
        # prefix_tree has one input. If that is on meta, the error names `out` as the mismatch.
        named = "out" if (name, change) == ("prefix_tree", meta) else key
        for changed in each_changed(value, change):
            tried += 1
            with pytest.raises((TypeError, ValueError), match=rf"\b{named}\b"):
                function(**given | {key: changed})
    assert tried > 1


@pytest.mark.parametrize("change", [freed, meta])
def test_methods_and_lists_name_a_tensor_with_no_memory(change):
    given = both_sides("accept")[1]
    tree, path, one = given["tree"], ops.accept(**given), torch.tensor(1)
    uses = [
        ("index", lambda: tree[change(one)]),
        ("index[0]", lambda: path[change(one[None]),]),
        ("position[1]", lambda: ops.position_ids(tree, [one, change(one)])),
    ]
    for bad in each_changed(tree, change):
        uses += [("tree.", lambda t=bad: t.sizes), ("tree.", lambda t=bad: t.depths)]
        uses += [("tree.", lambda t=bad: t[0])]
    for bad in each_changed(tree[0], change):
        uses += [("trees[1].", lambda t=bad: ops.Tree.stack([tree[0], t]))]
    for bad in each_changed(path, change):
        uses += [("accepted.", bad.tolist), ("accepted.", lambda p=bad: p[0])]
    for name, use in uses:
        with pytest.raises(TypeError, match=rf"^{re.escape(name)}\w* must have memory"):
            use()


@pytest.mark.parametrize(("name", "key"), [("gather_path", "out"), ("compact_kv", "cache")])
def test_compiled_code_refuses_memory_that_was_freed_after_it_was_compiled(name, key):
    expected, given = both_sides(name)
    given[key] = given.get("values", given[key]).clone()
    compiled = torch.compile(lambda g: getattr(ops, name)(**g), fullgraph=True, backend="aot_eager")
    compiled(given)
    assert lists(given[key]) == expected
    given[key].untyped_storage().resize_(0)
    with pytest.raises(TypeError, match=f"{key}.* must have memory"):
        compiled(given)


def test_the_methods_compile():
    def methods(tree, path):
        stacked = ops.Tree.stack([tree[1], tree[0]], width=6)
        return stacked, stacked.sizes, stacked.depths, path[1]

    given = both_sides("accept")[1]
    arguments = given["tree"], ops.accept(**given)
    compiled = torch.compile(methods, fullgraph=True, backend="aot_eager")
    assert lists(compiled(*arguments)) == lists(methods(*arguments))


@pytest.mark.parametrize("name", [name for name in NAMES if "compact" not in name])
def test_meta_and_fake_calls_give_the_shapes(name):
    def shapes(result):
        if isinstance(result, torch.Tensor):
            return result.shape
        return [*map(shapes, result if isinstance(result, tuple) else vars(result).values())]

    function, given, mode = getattr(ops, name), both_sides(name)[1], FakeTensorMode()
    expected = shapes(function(**given))
    assert shapes(function(**{k: all_changed(v, meta) for k, v in given.items()})) == expected
    fakes = {key: all_changed(each, mode.from_tensor) for key, each in given.items()}
    with mode:
        assert shapes(function(**fakes | {"out": function(**fakes)})) == expected


def test_compaction_takes_a_batch_axis():
    expected, given = both_sides("compact_kv")
    moved = given | {"cache": given["cache"].transpose(0, 1), "axis": 0, "batch_axis": 1}
    torch.compile(ops.compact_kv, fullgraph=True, backend="aot_eager")(**moved)
    assert lists(given["cache"]) == expected
