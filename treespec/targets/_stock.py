"""Telling whether a function is a library's own, and still where the library put it."""

import inspect
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property, partial
from types import CodeType, FunctionType
from typing import Any

from torch import Tensor

# torch, transformers, and the packages that transformers itself calls or is wrapped by.
LIBRARIES = {"accelerate", "kernels", "peft", "torch", "torchao", "transformers", "treespec"}
LIBRARIES |= {"causal_conv1d", "fla", "huggingface_hub", "mamba_ssm"}
# Python's own modules, but for the one whose mocks people patch with.
STANDARD = sys.stdlib_module_names - {"unittest"}


def is_library(module_name: str | None) -> bool:
    return str(module_name).partition(".")[0] in LIBRARIES


def parts_of(value: Any, seen: set[int] | None = None) -> Iterator[Any]:
    """Yields a callable and all that it wraps, outermost first."""
    seen = set() if seen is None else seen
    if id(value) in seen:
        return
    seen.add(id(value))
    inner: list[Any] = []
    if isinstance(value, FunctionType):
        inner += [getattr(value, "__wrapped__", None)]
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # The cell may be empty.
                inner += [cell.cell_contents] * inspect.isroutine(cell.cell_contents)
    elif isinstance(value, partial | cached_property):
        inner = [value.func]
    elif isinstance(value, property):
        inner = [value.fget]
    elif is_kernel_function(value):
        inner = [type(value).forward]
    else:  # such as a method, or a function under `lru_cache`
        inner = [getattr(value, name, None) for name in ("__func__", "__wrapped__")]
    yield value
    for each in inner:
        if each is not None:
            yield from parts_of(each, seen)


def is_kernel_function(value: Any) -> bool:
    """Whether `value` is one of the modules into which the package `kernels` turns functions."""
    return type(value).__name__ == "Func" and hasattr(value, "kernel_layer_name")


def is_own(value: Any) -> bool:
    """Whether a callable runs nothing but the libraries' code, through all of its wrappers."""
    return all(map(_is_own_part, parts_of(value)))


def _is_own_part(part: Any) -> bool:
    if not isinstance(part, FunctionType):
        return _is_trusted((part if isinstance(part, type) else type(part)).__module__)
    # A wrapper may copy `__module__`, and code from `exec` may borrow a module's globals.
    name = part.__globals__.get("__name__")
    files = part.__globals__.get("__file__"), f"<frozen {name}>"
    is_generated = part.__code__.co_qualname.startswith("__create_fn__")  # by `dataclass`
    return _is_trusted(name) and (part.__code__.co_filename in files or is_generated)


def _is_trusted(module_name: str | None) -> bool:
    return is_library(module_name) or str(module_name).partition(".")[0] in STANDARD


def is_unchanged(owner: Any, name: str) -> bool:
    """Whether a module's or a class's function is its own, and was not put there from elsewhere."""
    if not is_own(value := vars(owner)[name]):
        return False
    # The function that was defined under this name may be anywhere among its decorators.
    defined = [_definition(each) for each in parts_of(value) if inspect.isroutine(each)]
    if not (defined := [each for each in defined if each is not None]):
        return True
    if defined[0][1].startswith("boolean_dispatch.") and value.__name__ == name:  # torch made it.
        return True
    if owner is Tensor:  # Its methods come from several files, and its operators wrap others.
        return name.startswith("__") or any(each.endswith(name) for _, each in defined)
    is_class = isinstance(owner, type)
    home = owner.__module__ if is_class else owner.__name__
    if (home, f"{owner.__qualname__}.{name}" if is_class else name) in defined:
        return True
    is_imported = not is_class and any(each.strip("_") == name.strip("_") for _, each in defined)
    if is_imported and f"\ndef {name}(" not in _source(home):
        return True
    return any(_is_alias(name, home, *each) for each in defined)


def _definition(function: Any) -> tuple[str, str] | None:
    """Returns the file and the name under which a function was written."""
    if isinstance(function, FunctionType):
        return function.__globals__.get("__name__", ""), function.__code__.co_qualname
    return None if hasattr(function, "__func__") else ("", getattr(function, "__name__", ""))


def _is_alias(name: str, home: str, origin: str, real: str) -> bool:
    """Whether the library's own source gives the function `real` that other name."""
    real = re.escape(real.partition(".<locals>")[0].rpartition(".")[2])
    pattern = rf"{real} as {name}\b|{name}(: [^=\n]*)? = [^=]{{0,120}}?\b{real}\b"
    return any(re.search(pattern, _source(each)) for each in {home, origin})


@cache
def _source(module_name: str | None) -> str:
    try:
        return inspect.getsource(sys.modules[str(module_name)])
    except (KeyError, OSError, TypeError):  # A compiled module has none.
        return ""


def names_used(value: Any) -> set[str]:
    """Returns every global and attribute name in the code of a callable and of its wrappers."""
    codes = [each.__code__ for each in parts_of(value) if isinstance(each, FunctionType)]
    codes += [value] * isinstance(value, CodeType)
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, CodeType)]
    return {name for code in codes for name in code.co_names}
