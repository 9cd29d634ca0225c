"""Finding a model's hooks, telling a user's from a library's, and muting the user's."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch.nn.modules import module as torch_module

from treespec.targets import _transformers
from treespec.targets._stock import is_library, is_own
from treespec.targets._twin import Module, twin
from treespec.targets.cpu._operations import Prepacked

EVERY_ROW = 2**31
LOCAL_HOOKS = "_forward_pre_hooks", "_forward_hooks"


class Hook(NamedTuple):
    """A function that a forward pass fires."""

    where: str  # the name of its module
    module: Any  # None for a global hook
    function: Any
    is_forward: bool = False  # It was assigned as the module's `forward`.

    @property
    def packages(self) -> set[str]:
        return _packages(self.function, self.module)


def has_hooks(model: Any) -> bool:
    """Whether the model has any hook that may change what a pass computes."""
    return not all(
        isinstance(each.function, Prepacked) or _transformers.captures_outputs(each.function)
        for each in _hooks(model)
    )


def has_wrapped_forward(model: Any) -> bool:
    """Whether a `forward` set on a module may call that very module, and so bypass its twin."""
    return any(
        each.is_forward
        and not isinstance(each.function, Prepacked)
        and getattr(vars(each.module).get("_old_forward"), "__self__", None) is not each.module
        for each in _hooks(model)
    )


def users_hooks(model: Any) -> list[str]:
    """Returns the names of the modules that have a user's hook, or a `forward` set by a user."""
    from_hub = _transformers.has_hub_kernels(model)
    return [
        each.where
        for each in _hooks(model)
        if _has_accelerate_subclass(each.module)
        or not (
            all(map(is_library, each.packages))
            or (from_hub and each.is_forward and hasattr(each.module, "kernel_layer_name"))
        )
    ]


def _has_accelerate_subclass(module: Any) -> bool:
    """Whether the module has a user's `ModelHook`, which accelerate calls from its `forward`."""
    hook = getattr(module, "_hf_hook", None)
    return hook is not None and not all(is_own(type(e)) for e in getattr(hook, "hooks", [hook]))


def has_request_hooks(model: Any) -> bool:
    """Whether a hook may assume one batch entry per request, as PEFT's `adapter_names` does."""
    return any("peft" in each.packages for each in _hooks(model)) or bool(users_hooks(model))


def without_user_hooks(model: Module, *, gives_states: bool = False) -> Module:
    """Returns the model, or a twin of it that fires none of the user's hooks.

    A `forward` that is set on a module stays active, since it may do the layer's computation.
    """
    _transformers.install_output_hooks(model, wanted=gives_states)
    is_global = any(each.module is None for each in _hooks(model))

    def change(module: Any) -> dict[str, Any]:
        changes: dict[str, Any] = {}
        for name in LOCAL_HOOKS:
            hooks = vars(module)[name]
            kept = {k: v for k, v in hooks.items() if all(map(is_library, _packages(v, module)))}
            changes |= {name: kept} if len(kept) < len(hooks) else {}
        if _has_accelerate_subclass(module):
            changes["_hf_hook"] = type(module._hf_hook).__mro__[-2]()  # Its base does nothing.
        if is_global and not any((vars(module) | changes)[name] for name in LOCAL_HOOKS):
            # torch calls this in place of the function that fires the hooks.
            changes["_compiled_call_impl"] = lambda own, *inputs, **more: own.forward(
                *inputs, **more
            )
        return changes

    return twin(model, change)


def activation_settings(model: Any) -> list[dict[str, Any]]:
    """Returns the keyword dicts of PEFT's hooks for activated LoRA (aLoRA).

    Their `alora_offsets` say how many of a pass's last rows the adapter applies to.
    """
    settings = (getattr(each.function, "keywords", {}) for each in _hooks(model))
    return [each for each in settings if each.get("alora_offsets") is not None]


@contextmanager
def activated_on_every_row(hooks: list[dict[str, Any]]) -> Iterator[None]:
    """Applies an activated LoRA to every row of a pass.

    Once such an adapter is active, plain decoding applies it to every token after the prompt.
    """
    saved = [(each, each["alora_offsets"]) for each in hooks]
    try:
        for settings, offsets in saved:
            settings["alora_offsets"] = [each and EVERY_ROW for each in offsets]
        yield
    finally:
        for settings, offsets in saved:
            settings["alora_offsets"] = offsets


def _hooks(model: Any) -> Iterator[Hook]:
    for hooks in torch_module._global_forward_pre_hooks, torch_module._global_forward_hooks:
        yield from (Hook("every module", None, each) for each in list(hooks.values()))
    for name, module in model.named_modules():
        for hooks in module._forward_pre_hooks, module._forward_hooks:
            if hooks:
                yield from (Hook(name, module, each) for each in list(hooks.values()))
        if "forward" in vars(module):
            yield Hook(name, module, module.forward, is_forward=True)


def _packages(function: Any, module: Any) -> set[str]:
    """Returns the packages whose code a hook runs, through all of its wrappers.

    The module's own `forward` does not count. A wrapper may copy `__module__` from the function
    that it wraps, so the package is read from the function's globals.
    """
    function = getattr(function, "__func__", function)
    if function is None or function is getattr(type(module), "forward", None):
        return set()
    inner = _packages(getattr(function, "__wrapped__", None), module)
    if isinstance(function, partial):
        return inner | _packages(function.func, module)
    name = getattr(function, "__globals__", {}).get("__name__", type(function).__module__)
    return inner | {name.partition(".")[0]}
