"""Passing a call through the model's own `generate`, which reads its keywords for us."""

from collections.abc import Callable
from typing import Any

from transformers import StoppingCriteriaList, StopStringCriteria


class Unswitched:
    """Wraps our own `custom_generate`, so that an enabled model passes the call on as it is."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.__wrapped__ = function  # transformers reads its signature.

    def __call__(self, *inputs: Any, **keywords: Any) -> Any:
        return self.__wrapped__(*inputs, **keywords)


def setting(model: Any, options: dict[str, Any], name: str) -> Any:
    """Returns a setting from the keywords, else the call's config, else the model's."""
    configs = options.get("generation_config"), model.generation_config
    values = (getattr(config, name, None) for config in configs)
    return options.get(name, next((each for each in values if each is not None), None))


def stop_string_criteria(model: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Returns keywords that replace `stop_strings` with the equivalent stopping criterion.

    With any `custom_generate`, transformers drops the tokenizer before it builds that criterion.
    """
    strings = setting(model, options, "stop_strings")
    if strings is None or options.get("tokenizer") is None:
        return {}
    criteria = StoppingCriteriaList(options.get("stopping_criteria") or [])
    if StopStringCriteria not in map(type, criteria):  # The caller's own takes precedence.
        criteria.append(StopStringCriteria(options["tokenizer"], strings))
    return {"stop_strings": None, "stopping_criteria": criteria}
