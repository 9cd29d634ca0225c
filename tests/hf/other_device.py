"""A device that, like MPS, is neither the CPU nor CUDA: ``python -m tests.hf.other_device``.

Its tensors wrap CPU tensors. As on a real device, they have no memory that the core can reach and
no float64, and do not mix with CPU tensors. A backend cannot be unregistered, so this runs in a
process of its own.
"""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from tests.heads.test_decoding import TINY, load_target
from tests.hf import families, tiny
from tests.hf.families import Decoys, prompt
from treespec.hf import Stats, generate
from treespec.targets import _verdict

aten = torch.ops.aten
INDEXING = aten.index, aten.index_put_, aten._index_put_impl_


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        assert held.dtype != torch.float64
        with torch.inference_mode(held.is_inference()):
            layout = {"strides": held.stride(), "storage_offset": held.storage_offset()}
            own = cls._make_wrapper_subclass(
                cls, held.shape, **layout, dtype=held.dtype, device=DEVICE
            )
        own.held = held
        return own

    def tolist(self):
        return self.held.tolist()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return run(op, args, kwargs or {})


def run(op, args, kwargs):
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    remote = any(isinstance(each, Remote) for each in tensors)
    may_mix = op is aten.copy_.default or (op.overloadpacket in INDEXING and not args[0].is_cpu)
    if remote and not may_mix and any(each.is_cpu and each.ndim for each in tensors):
        raise RuntimeError(f"{op} got tensors on two devices")
    if kwargs.get("device") is not None:
        remote, kwargs = (
            kwargs["device"].type == DEVICE.type,
            kwargs | {"device": torch.device("cpu")},
        )
    held_args, held_kwargs = tree_map_only(Remote, lambda each: each.held, (args, kwargs))
    result = op(*held_args, **held_kwargs)
    if op._schema.is_mutable and isinstance(result, torch.Tensor):
        return kwargs.get("out", args[0])
    return tree_map_only(torch.Tensor, Remote, result) if remote else result


class Factories(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return run(op, args, kwargs or {})


class Literals(TorchFunctionMode):
    """Handles the functions that make a tensor from Python numbers, which dispatch modes miss."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.Tensor.new_tensor and isinstance(args[0], Remote):
            return Remote(args[0].held.new_tensor(*args[1:], **kwargs))
        if func in (torch.tensor, torch.as_tensor) and kwargs.get("device") is not None:
            return func(*args, **kwargs | {"device": "cpu"}).to(kwargs["device"])
        if func in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            index = [torch.tensor(i, dtype=int) if type(i) in (list, range) else i for i in index]
            args = args[0], tuple(index), *args[2:]
        if func is torch.Tensor.__setitem__ and not isinstance(args[2], torch.Tensor):
            args = *args[:2], args[0].new_full((), args[2])
        return func(*args, **kwargs)


def same_on_both(model, inputs, make, method="tree", **options):
    options["max_new_tokens"] = 12
    expected, stats = generate(model, **inputs, **options, nodes=0), Stats()
    with Factories(), Literals():
        model, inputs = model.to(DEVICE), {name: each.to(DEVICE) for name, each in inputs.items()}
        found = generate(model, **inputs, **options, **make(expected[:, -12:]), stats=stats)
        assert found.device == DEVICE
        assert found.tolist() == expected.tolist()
    assert stats.method == method, stats.reason
    assert stats.drafted


def main():
    for kind, method in {"gemma3_text": "tree", "qwen3_5_text": "tree", "t5": "chain"}.items():
        for options in {}, {"do_sample": True, "seed": 3}, {"repetition_penalty": 1.2}:

            def knowing(texts, method=method):
                return {"drafter": Decoys(texts, method == "tree"), "nodes": 20}

            same_on_both(families.build(kind), prompt(2, 9), knowing, method, **options)
    same_on_both(load_target(), {"input_ids": tiny.PROMPT}, lambda _: {"nodes": 9})
    same_on_both(load_target(), {"input_ids": tiny.PROMPT}, lambda _: {"drafter": TINY / "eagle3"})
    model = load_target()
    same_on_both(
        model, {"input_ids": tiny.PROMPT}, lambda _: {"assistant_model": model, "nodes": 5}
    )


if __name__ == "__main__":
    _setup_privateuseone_for_python_backend()
    DEVICE = torch.device("privateuseone", 0)
    _verdict._modes = list  # These modes are the device, and no user's code.
    main()
    print("equal")
