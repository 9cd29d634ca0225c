import pytest
import torch

import treespec
from tests.ops.cases import CASES, Case
from treespec import ops
from treespec.ops import _backends, _folded, tree_attention

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.filterwarnings("error")
def test_it_equals_attention_with_a_dense_mask(name, dtype, device):
    case = Case(dtype, device, **CASES[name])
    arguments, options = case.arguments()
    case.check(tree_attention(*arguments, **options), case.expected())
    case.check_packed(_backends.attend)


def test_one_tree_and_one_past_serve_a_batch():
    case = Case(pasts=(9, 9))
    case.parents[1] = case.parents[0]
    tree = treespec.Tree(case.parents[0].tolist(), case.parents[0].tolist())
    found = tree_attention(case.query * 0.4 * 16**0.5, case.keys, case.values, tree, 9)
    case.check(found, case.expected())


def test_slots_past_the_rows_are_never_read():
    case = Case()
    expected = case.expected()
    for at, past in enumerate(case.past + 11):
        case.keys[at, :, past:] = case.values[at, :, past:] = torch.nan
    arguments, options = case.arguments()
    case.check(tree_attention(*arguments, **options), expected)


def test_it_compiles_whole():
    case = Case(**CASES["everything"])
    arguments, options = case.arguments(ops.Tree)
    compiled = torch.compile(tree_attention, fullgraph=True, backend="aot_eager")
    case.check(compiled(*arguments, **options), case.expected())


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        ({"past": 134}, ValueError, r"past must be in 0\.\.133"),
        ({"past": torch.tensor([0, -1, 0])}, ValueError, "past must be in"),
        ({"past": torch.tensor([0, 1])}, ValueError, r"past must .* shape \(3,\)"),
        ({"past": 1.0}, TypeError, "past must be integers"),
        ({"tree": treespec.Tree.empty(4)}, ValueError, r"tree must have shape \(3, 11\)"),
        ({"tree": [0, 0]}, TypeError, "tree must be a Tree"),
        ({"keys": torch.zeros(3, 4, 144, 16)}, ValueError, "KV dividing H"),
        ({"keys": torch.zeros(3, 2, 144, 16).half()}, TypeError, "one float dtype"),
        ({"values": torch.zeros(1, device="meta")}, ValueError, "values must be on cpu"),
        ({"query": [1.0]}, TypeError, "query must be a torch tensor"),
        ({"window": 0}, ValueError, "window must be above 0"),
        ({"sinks": torch.zeros(2)}, ValueError, r"sinks must have shape \(6,\)"),
        ({"padding_mask": torch.ones(3, 999)}, ValueError, "padding_mask must have shape"),
    ],
)
def test_bad_arguments(change, error, cause):
    names = "query", "keys", "values", "tree", "past"
    with pytest.raises(error, match=cause):
        tree_attention(**dict(zip(names, Case().arguments()[0], strict=True)) | change)


@pytest.mark.parametrize("threads", [2, 7])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "settings",
    [{}, {"width": 1}, {"window": 600, "softcap": 2.0, "sunk": True}, {"padded": True, "width": 1}],
)
def test_long_contexts_are_shared_among_threads(settings, dtype, threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    Case(dtype, pasts=(513, 514, 900), **settings).check_packed(_folded.attend)
