"""Finding every function that a pass calls, and patching one so that it changes the logits."""

import sys
from functools import wraps
from types import FunctionType

import torch
from torch.utils._pytree import tree_map

from treespec.targets._stock import is_kernel_function, parts_of

PACKAGES = "torch", "transformers", "peft"
BUILT_INS = torch, torch.nn.functional, torch.Tensor  # the owners of compiled functions


def called_by(model, tokens):
    """Returns (owner, name) for each function that runs inside the passes of plain decoding."""
    codes, compiled, files, depth = set(), set(), set(), [0]
    first = torch.nn.Module.__call__.__code__

    def note(frame, event, function):
        if event == "call" and (depth[0] or frame.f_code is first):
            depth[0] += 1
            codes.add(frame.f_code)
            files.add(frame.f_globals.get("__name__", ""))
        elif event == "return" and depth[0]:
            depth[0] -= 1
        elif event == "c_call" and depth[0]:
            compiled.add(function.__name__)

    model.generate(tokens, max_new_tokens=2)  # Lazy imports and caches are not part of a pass.
    sys.setprofile(note)
    try:
        model.generate(tokens, max_new_tokens=2)
    finally:
        sys.setprofile(None)
    modules = [sys.modules[each] for each in sorted(files) if each.startswith(PACKAGES)]
    classes = [
        value
        for module in modules
        for value in vars(module).values()
        if type(value) is not type(torch.ByteTensor)
        and isinstance(value, type)
        and value.__module__ == module.__name__
    ]
    found = [
        (owner, name)
        for owner in dict.fromkeys(modules + classes)
        for name, value in vars(owner).items()
        if (isinstance(value, FunctionType) or is_kernel_function(value))
        and code_of(value, name) in codes
    ]
    # Plain decoding indexes the logits after the pass too, so bent indexing has no right answer.
    names = [(owner, name) for owner in BUILT_INS for name in sorted(compiled - {"__getitem__"})]
    return found + [(owner, name) for owner, name in names if callable(getattr(owner, name, 0))]


def code_of(function, name):
    """Returns the code under all decorators, whose own code many functions share."""
    codes = [each.__code__ for each in parts_of(function) if isinstance(each, FunctionType)]
    return next((each for each in reversed(codes) if each.co_name == name), codes[-1])


def patch(monkeypatch, owner, name):
    """Wraps a function as people do, to bend its floating-point results. Returns its calls."""
    original, calls, is_bending = getattr(owner, name), [], [False]

    def bent(value):
        is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
        return value * 1.25 if is_float and value.ndim > 1 else value

    def patched(*inputs, **options):
        result = original(*inputs, **options)
        if is_bending[0] or not isinstance(result, torch.Tensor | tuple):
            return result
        is_bending[0] = True
        try:
            calls.append(name)
            return tree_map(bent, result) if type(result) in (torch.Tensor, tuple) else result
        finally:
            is_bending[0] = False

    is_function = isinstance(original, FunctionType)
    monkeypatch.setattr(owner, name, wraps(original)(patched) if is_function else patched)
    return calls
