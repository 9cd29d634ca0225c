"""Running a model with some of its parts replaced, while nobody else sees a change.

A twin is a shallow copy of the modules that differ, and of those above them. It shares every weight
and every other module with the model, and no class or function is touched.
"""

from collections.abc import Callable, Mapping
from functools import partial, update_wrapper
from types import CellType, FunctionType, MethodType
from typing import Any, TypeVar
from weakref import ref

from torch import nn

from treespec.targets._stock import is_kernel_function, names_used, parts_of

Module = TypeVar("Module", bound=nn.Module)
# Returns the attributes in which a module's twin is to differ. A `forward` among them takes the
# twin as its first argument.
Change = Callable[[Any], dict[str, Any]]


def twin(module: Module, *changes: Change, compiles: bool = False) -> Module:
    """Returns the module itself if nothing in it changes.

    If it `compiles`, the twin is compiled wherever the module is. Otherwise none of it is.
    """
    own: Any = module._modules.get("_orig_mod", module)
    children = {
        name: child if child is None else twin(child, *changes, compiles=compiles)
        for name, child in own._modules.items()
    }
    attributes = {name: value for change in changes for name, value in change(own).items()}
    is_compiled = vars(own).get("_compiled_call_impl") or _uncompiled(vars(own).get("forward"))
    if not (attributes or (is_compiled and not compiles) or children != own._modules):
        return module if compiles else own
    copy: Any = object.__new__(type(own))
    held = vars(copy)
    held.update(vars(own), _modules=children)
    if not compiles:
        held["_compiled_call_impl"] = None
    for name in held.keys() & {"forward", "_old_forward", "_compiled_call_impl"}:
        moved = _bound_to(copy, own, _uncompiled(held[name]) or held[name])
        held[name] = _compiled_like(held[name], moved) if compiles else moved
    for name in attributes.keys() & {"forward", "_compiled_call_impl"}:
        attributes[name] = _weakly_bound(attributes[name], copy)
    if "forward" in attributes and "_old_forward" in held:  # accelerate calls it from its own.
        attributes["_old_forward"] = attributes.pop("forward")
    held.update(attributes)
    if compiles and module is not own:
        copy = _compiled_like(module.forward, copy)
    return copy  # type: ignore[no-any-return]


def _uncompiled(function: Any) -> Any:
    return getattr(function, "_torchdynamo_orig_callable", None)


def _compiled_like(function: Any, other: Any) -> Any:
    """Compiles `other` as `function` was, if it was.

    torch's wrapper holds the decorator that made it. Using that one again keeps the user's options,
    and the code that earlier twins have compiled.
    """
    if not (_uncompiled(function) and isinstance(function, FunctionType)):
        return other
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    return cells["self"].cell_contents(other) if "self" in cells else other


def _bound_to(copy: nn.Module, module: nn.Module, function: Any) -> Any:
    if isinstance(function, MethodType) and function.__self__ is module:
        return MethodType(function.__func__, copy)
    if isinstance(function, partial) and function.args[:1] == (module,):
        moved = partial(function.func, copy, *function.args[1:], **function.keywords)
        vars(moved).update(vars(function))
        return moved
    return function


def _weakly_bound(function: Callable[..., Any], module: nn.Module) -> Callable[..., Any]:
    """A bound method would make a cycle, and so keep the weights until the next collection."""
    weak = ref(module)
    return lambda *inputs, **options: function(weak(), *inputs, **options)


def with_globals(function: Any, stand_ins: Mapping[str, Any], depth: int = 2) -> Any:
    """Returns a copy of a library's function that calls `stand_ins` for those global names.

    That holds inside its decorators, and `depth` calls deep within its own file. If it calls none
    of them, the function itself is returned.
    """
    if is_kernel_function(function):
        inner = next(each for each in [*parts_of(function)][2:] if isinstance(each, FunctionType))
        return function if (copy := with_globals(inner, stand_ins, depth)) is inner else copy
    if not isinstance(function, FunctionType):
        return function
    space, names = function.__globals__, {}
    for name in names_used(function.__code__).intersection(space):
        if name in stand_ins:
            names[name] = stand_ins[name]
        elif depth and getattr(found := space[name], "__module__", "") == space["__name__"]:
            names[name] = with_globals(found, stand_ins, depth - 1)
    names = {name: value for name, value in names.items() if value is not space[name]}
    cells = tuple(_cell(each, function, stand_ins, depth) for each in function.__closure__ or ())
    if not names and all(a is b for a, b in zip(cells, function.__closure__ or (), strict=True)):
        return function
    copy = FunctionType(function.__code__, space | names, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return update_wrapper(copy, function)


def _cell(cell: CellType, owner: Any, stand_ins: Mapping[str, Any], depth: int) -> CellType:
    if cell == CellType() or cell.cell_contents is owner:
        return cell
    copy = with_globals(cell.cell_contents, stand_ins, depth)
    return cell if copy is cell.cell_contents else CellType(copy)
