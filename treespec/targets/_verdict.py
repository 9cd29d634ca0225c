"""The one rule for shortcuts: they stand in only for code that is a library's own, and unchanged.

People patch a model's classes and functions to extend its context, steer it or try an idea. All
such code is foreign, and runs as it is written.
"""

import inspect
import sys
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from operator import attrgetter, is_
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import nn
from transformers import Cache, PreTrainedConfig, cache_utils, masking_utils
from transformers.integrations import moe, sdpa_attention
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.utils.generic import ModelOutput

from treespec.targets import _transformers
from treespec.targets._models import rope_switches
from treespec.targets._stock import is_library, is_own, is_unchanged, names_used, parts_of
from treespec.targets.exactness._quantised import quantised_layers

TORCH = torch, torch.functional, nn.functional, torch._C._nn, torch.Tensor
CACHES = (
    cache_utils,
    *(
        each
        for each in vars(cache_utils).values()
        if isinstance(each, type) and each.__module__ == cache_utils.__name__
    ),
)
# What a pass may call besides its modules' classes, and the functions in those classes' files.
SHARED = (
    *TORCH,
    *CACHES,
    masking_utils,
    moe,
    sdpa_attention,
    *type(ALL_ATTENTION_FUNCTIONS).__mro__[:2],
    type(moe.ALL_EXPERTS_FUNCTIONS),
    ModelOutput,
    *PreTrainedConfig.__mro__[:-1],
    *map(sys.modules.get, _transformers.HELPERS),
)
# Where a pass begins: the names that the registries, Python and the decode loop call.
ENTRIES = {"forward", *_transformers.BETWEEN_PASSES}
ENTRIES |= {"sdpa_attention_forward", "sdpa_mask", "eager_mask", "get_seq_length"}
ENTRIES |= {"grouped_mm_experts_forward", "batched_mm_experts_forward"}
ENTRIES |= {"__init__", "__call__", "__getattr__", "__getattribute__", "__post_init__"}
ENTRIES |= {"__contains__", "__getitem__", "__iter__", "__len__", "__setitem__"}
# A tensor's operators are written in C, so any that its class has in Python counts too.
OPERATORS = {
    f"__{side}{each}__"
    for each in ("add", "sub", "mul", "truediv", "matmul", "pow", "neg", "and", "or", "le", "gt")
    for side in ("", "r", "i")
}
Foreign = tuple[Any, str, Any]  # where a piece of foreign code is, its name there, and the object


@dataclass(frozen=True)
class Verdict:
    """The foreign code that a model's pass may run."""

    foreign: tuple[Foreign, ...]

    @property
    def is_stock(self) -> bool:
        return not self.foreign

    @property
    def spares_torch(self) -> bool:
        return not any(owner in TORCH for owner, *_ in self.foreign)

    @property
    def spares_caches(self) -> bool:
        return not any(owner in CACHES for owner, *_ in self.foreign)

    @property
    def spares_functions(self) -> bool:
        """Whether nothing is foreign but modules and their methods."""
        return all(isinstance(o, type) and issubclass(o, nn.Module) for o, *_ in self.foreign)

    @property
    def key(self) -> Hashable:
        """Equal for equal foreign code, for as long as the verdict itself is kept."""
        return tuple((owner, name, _identity(value)) for owner, name, value in self.foreign)

    def on_any_rank(self, agree: Callable[..., list[float]]) -> "Verdict":
        """Adds the kinds of foreign code that other ranks have. `agree` gives the maxima."""
        spared = self.is_stock, self.spares_functions, self.spares_caches
        owners, anywhere = (nn.Module, masking_utils, cache_utils), agree(*(not s for s in spared))
        others = (o for o, s, found in zip(owners, spared, anywhere, strict=True) if s and found)
        return Verdict((*self.foreign, *((each, "* on another rank", None) for each in others)))

    def __str__(self) -> str:
        owner, name, _ = self.foreign[0]
        return f"{owner.__name__}.{name}"


def _identity(value: Any) -> Hashable:
    return id(getattr(value, "__func__", value)), id(getattr(value, "__code__", None))


def verdict_on(model: Any) -> Verdict:
    """Looks at the model's code afresh. With nothing changed, that takes about a millisecond."""
    modules = list(model.modules())
    kinds = set(map(type, modules))
    if not all(is_library(each.__module__) for each in kinds):
        # A quantised layer is always run as it is, and is tested for what it does to its rows.
        kinds -= set(map(type, quantised_layers(model).values()))
    code = _code_of(frozenset(kinds))
    foreign = [*code.foreign(), *_foreign_in_registries(modules), *_modes()]
    foreign += _foreign_rotaries(model, modules)
    from_hub = _transformers.has_hub_kernels(model)
    for module in modules:
        attributes = vars(module)
        for name in code.names.intersection(attributes):
            if callable(value := attributes[name]) and _is_foreign_attribute(module, name, value):
                foreign += [(type(module), name, value)] * (not (from_hub and name == "forward"))
    return Verdict(tuple(foreign))


def _foreign_rotaries(model: Any, modules: list[Any]) -> list[Foreign]:
    """Finds frequencies that change with the text's length, though the config has fixed ones."""
    kinds = {type(each): str(each.rope_type) for each in modules if "rope_type" in vars(each)}
    changing = {k: v for k, v in kinds.items() if "dynamic" in v or "longrope" in v}
    if not changing or not hasattr(model, "get_input_embeddings") or rope_switches(model):
        return []
    return [(kind, "rope_type", kind) for kind in changing]


def _is_foreign_attribute(module: Any, name: str, value: Any) -> bool:
    """The libraries wrap a module's entry points, but hide none of its other methods."""
    wraps_its_method = getattr(inspect.unwrap(value), "__self__", None) is module
    hides = name not in ENTRIES and hasattr(type(module), name) and not wraps_its_method
    return hides or not is_own(value)


class _Code:
    """The functions that a pass through some kinds of module can reach, found by their names."""

    def __init__(self, kinds: frozenset[type]) -> None:
        classes = {base for kind in kinds for base in kind.__mro__[:-1]}
        files = {
            sys.modules.get(each.__module__) for each in classes if is_library(each.__module__)
        }
        outputs = {v for each in files if each for v in vars(each).values() if _is_output(v)}
        self._owners = [each for each in {*classes, *files, *outputs, *SHARED} if each is not None]
        self._kinds = kinds
        self._survey()

    def _survey(self) -> None:
        names, new, entries = set[str](), ENTRIES | OPERATORS, []
        foreign: list[Foreign] = [
            (each, "forward", each) for each in self._kinds if not is_library(each.__module__)
        ]
        keys = [set(vars(each)) for each in self._owners]
        while new:
            names, used = names | new, set[str]()
            for owner in self._owners:
                for name in new.intersection(vars(owner)):
                    if name == "__init__" and not _is_output(owner):  # A pass makes no module.
                        continue
                    entries.append((vars(owner), name, value := vars(owner)[name]))
                    if _is_changed(owner, name, value):
                        foreign.append((owner, name, value))
                    used |= names_used(value) if _is_code(value) else set()
            new = used - names
        functions = [
            part
            for *_, value in entries
            for part in (parts_of(value) if _is_code(value) else ())
            if isinstance(part, FunctionType)
        ]
        foreign.sort(key=lambda each: (each[0].__name__, each[1]))
        self.names = names
        # One assignment, since other threads may be reading.
        self._found = foreign, keys, entries, functions, _bodies(functions)

    def foreign(self) -> list[Foreign]:
        """Surveys the code again only if any of it has been replaced since the last time."""
        _, keys, entries, functions, bodies = self._found
        if not (
            keys == [vars(each).keys() for each in self._owners]
            and all(space.get(name) is value for space, name, value in entries)
            and all(map(is_, _bodies(functions), bodies))
        ):
            self._survey()
        return self._found[0]


_code_of = lru_cache(64)(_Code)


def _bodies(functions: list[FunctionType]) -> list[Any]:
    return list(map(attrgetter("__code__"), functions))


def _is_code(value: Any) -> bool:
    if isinstance(value, type | ModuleType):
        return False
    return callable(value) or isinstance(value, property | classmethod)


def _is_output(owner: Any) -> bool:
    return isinstance(owner, type) and issubclass(owner, ModelOutput)


def _is_changed(owner: Any, name: str, value: Any) -> bool:
    if name == "__init__":
        return not is_own(value)
    if isinstance(owner, type) and not is_library(owner.__module__):
        return issubclass(owner, nn.Module) and _is_code(value)
    if name in ("torch", "nn", "F"):
        return not isinstance(value, ModuleType)
    if name == "ALL_ATTENTION_FUNCTIONS":
        return type(value) is not type(ALL_ATTENTION_FUNCTIONS)
    if isinstance(value, type):
        return issubclass(value, nn.Module | Cache | ModelOutput) and not is_own(value)
    return _is_code(value) and not is_unchanged(owner, name)


def _foreign_in_registries(modules: list[Any]) -> Iterator[Foreign]:
    users = {(id(m.config), type(m).__module__): m.config for m in modules if "config" in vars(m)}
    for (_, file), config in users.items():
        attention, experts = _transformers.implementations(config)
        own = getattr(sys.modules.get(file), "ALL_ATTENTION_FUNCTIONS", ALL_ATTENTION_FUNCTIONS)
        for registry, key, expected in (
            (own, attention, "sdpa_attention_forward" * (attention == "sdpa")),
            (masking_utils.ALL_MASK_ATTENTION_FUNCTIONS, attention, f"{attention}_mask"),
            (moe.ALL_EXPERTS_FUNCTIONS, experts, f"{experts}_experts_forward"),
        ):
            found = registry.get(key)
            # An encoder of images may use another of transformers' kinds of attention.
            is_swapped = key in ("sdpa", "eager") and getattr(found, "__name__", "") != expected
            if found is not None and (is_swapped or not is_own(found)):
                yield type(registry), key, found
            yield from ((type(registry), n, v) for n, v in vars(registry).items() if callable(v))


def _modes() -> list[Foreign]:
    """An active mode may change any operation. `torch.device` is a mode, but a harmless one."""
    modes = torch.overrides._get_current_function_mode_stack()
    modes += torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    kinds = (type(each) for each in modes)
    return [(torch, k.__name__, k) for k in kinds if k.__name__ != "DeviceContext"]
