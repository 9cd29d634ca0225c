"""`enable` and `disable`, which replace a model's `generate` for code that calls it indirectly."""

import copy
import inspect
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import update_wrapper
from operator import itemgetter
from typing import Any, TypeVar

from treespec.generation._keywords import Unswitched
from treespec.generation._options import (
    DRAFTER_OPTIONS,
    OWN_OPTIONS,
    check_names,
    read_options,
    read_seeds,
)
from treespec.heads._drafter import HeadDrafter
from treespec.hf._generate import EndsOnce, keywords_for_trees, tree_decoding
from treespec.hf._generate_batch import generate_batch
from treespec.targets._records import record_of
from treespec.targets._wrappers import unwrapped
from treespec.targets.exactness._refusals import USE_GENERATE, Refusal

Model = TypeVar("Model")
# The model attribute that is set while trees are enabled. `disable` cannot remove a `_Switch` that
# other code has wrapped since, so each switch checks this attribute.
IS_ON = "_takes_trees"


def enable(model: Model, **options: Any) -> Model:
    """Makes the model's `generate` and `generate_batch` use trees, and returns the model.

    `options` are defaults for the keywords that `treespec.hf.generate` adds, other than
    `prediction` and `grammar`, and a call may override them. A call that trees cannot serve falls
    back to plain decoding, with one warning for each reason.
    """
    target = _model_to_switch(model)
    check_names("enable", options)
    # Check the options now, so that a mistake raises here and not deep inside a pipeline.
    read_options(target, **_without(options, ("seed",)))
    read_seeds(options.get("seed"), None)
    for name, switch in SWITCHES.items():
        if (current := getattr(target, name, None)) is not None:
            plain = current.plain if isinstance(current, _Switch) else current
            setattr(target, name, switch(target, plain, options))
    vars(target)[IS_ON] = True
    return model


def disable(model: Any) -> None:
    """Undoes `enable`, and frees the buffers, graphs and 4-bit copy that the model has kept.

    Calls that are already running finish with trees.
    """
    target = _model_to_switch(model)
    vars(target).pop(IS_ON, None)
    record_of(target).free()
    for name in SWITCHES:
        if isinstance(current := getattr(target, name, None), _Switch):
            if getattr(current.plain, "__func__", None) is getattr(type(target), name, ...):
                vars(target).pop(name, None)
            else:
                setattr(target, name, current.plain)


def _model_to_switch(model: Any) -> Any:
    """Returns the model inside any wrappers.

    The switch goes on that model, since wrappers forward `generate` to it and may be removed later.
    """
    target = unwrapped(model)
    if isinstance(model, type) or not callable(getattr(target, "generate", None)):
        raise TypeError(
            "model must be one with a generate method, such as a pipeline's .model, "
            f"got {type(model).__name__}"
        )
    return target


class _Switch:
    """Replaces a method of a model. It holds no state of a call, so threads can share it."""

    def __init__(self, model: Any, plain: Callable[..., Any], options: dict[str, Any]) -> None:
        self.model, self.plain, self.options = model, plain, options
        self.warned: set[str] = set()
        update_wrapper(self, plain, updated=())

    def __call__(self, *inputs: Any, **keywords: Any) -> Any:
        raise NotImplementedError

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Switch":
        options = dict(self.options)
        if isinstance(options.get("drafter"), HeadDrafter):
            options["drafter"] = options["drafter"]._for_copy(memo)
        return type(self)(copy.deepcopy(self.model, memo), copy.deepcopy(self.plain, memo), options)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as the plain method, so that a pickled model loads without treespec."""
        return itemgetter(0), ([self.plain],)

    def _report(self, reason: str, options: dict[str, Any]) -> None:
        if (stats := options.get("stats")) is not None:
            stats.method, stats.reason = "plain", reason
        if options.get("seed") is not None:
            reason += "; seed= then has no effect"
        if reason not in self.warned:
            self.warned.add(reason)
            warnings.warn(f"this call runs without treespec, as {reason}", RuntimeWarning, 3)


class _Generate(_Switch):
    def __call__(self, *inputs: Any, **keywords: Any) -> Any:
        loop = keywords.get("custom_generate")
        if loop is tree_decoding or isinstance(loop, Unswitched) or IS_ON not in vars(self.model):
            return self.plain(*inputs, **keywords)
        if 1 < len(inputs) <= len(names := _positional_names(self.plain)):
            keywords = dict(**dict(zip(names[1:], inputs[1:], strict=False)), **keywords)
            inputs = inputs[:1]
        with ExitStack() as cleanup:
            if (streamer := keywords.get("streamer")) is not None:
                streamer = keywords["streamer"] = _Restartable(streamer)
                cleanup.callback(streamer.close)
            options = self._with_defaults(keywords)
            try:
                return self.plain(*inputs, **keywords_for_trees(self.model, options))
            except Refusal as refusal:
                if keywords.get("grammar") is not None:  # Plain decoding would ignore the grammar.
                    raise
                reason = str(refusal).removesuffix(f", {USE_GENERATE}")
            self._report(reason, options)
            if streamer is not None:
                streamer.restart()
            return self.plain(
                *inputs, **_without(keywords, (*OWN_OPTIONS, "prediction", "grammar"))
            )

    def _with_defaults(self, keywords: dict[str, Any]) -> dict[str, Any]:
        """Returns a call's keywords on top of the options given to `enable`.

        If the call sets any of `DRAFTER_OPTIONS`, none of those is taken from `enable`.
        """
        chosen = {
            name: keywords[name] for name in DRAFTER_OPTIONS if keywords.get(name) is not None
        }
        defaults = _without(self.options, DRAFTER_OPTIONS) if chosen else self.options
        return defaults | _without(keywords, DRAFTER_OPTIONS) | chosen


class _GenerateBatch(_Switch):
    def __call__(self, *inputs: Any, **keywords: Any) -> Any:
        try:
            if IS_ON in vars(self.model):
                return generate_batch(self.model, self.options, *inputs, **keywords)
        except Refusal as refusal:
            self._report(str(refusal).removesuffix(f", {USE_GENERATE}"), self.options)
        return self.plain(*inputs, **keywords)


SWITCHES = {"generate": _Generate, "generate_batch": _GenerateBatch}


def _positional_names(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]


def _without(options: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in names}


class _Restartable(EndsOnce):
    """Wraps a streamer, so that a refused call can start again with plain decoding.

    The streamer gets the prompt before the refusal. It must not get the prompt again, or be ended
    before the second attempt has run.
    """

    def __init__(self, streamer: Any) -> None:
        super().__init__(streamer)
        self._puts = self._repeats = 0

    def put(self, value: Any) -> None:
        if self._repeats:
            self._repeats -= 1
        else:
            self._puts += 1
            super().put(value)

    def end(self) -> None:
        if self._puts > 1:
            self.close()

    def restart(self) -> None:
        self._repeats = self._puts

    def close(self) -> None:
        super().end()
