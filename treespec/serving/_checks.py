"""Checks of a request's JSON values.

A check takes a value and the name of its field. It returns the value to use, or raises a
`RequestError` that names the field.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")
Check = Callable[[Any, str], Any]
JSON_NAMES = {str: "a string", bool: "true or false", list: "a list", dict: "an object"}


class RequestError(ValueError):
    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field} {problem}")
        self.field = field


@contextmanager
def naming(field: str) -> Iterator[None]:
    """Puts the field's name before the message of a ValueError."""
    try:
        yield
    except ValueError as error:
        raise RequestError(field, str(error)) from None


def known_fields(checks: dict[str, Check], value: Any, field: str = "") -> dict[str, Any]:
    """Checks an object's fields, and returns the checked values by name.

    A field is left out if it has no check, if it is null, or if its check returns None.
    """
    given, prefix = typed(value, dict, field), f"{field}." if field else ""
    wanted = [key for key in given if key in checks and given[key] is not None]
    found = {key: checks[key](given[key], prefix + key) for key in wanted}
    return {key: value for key, value in found.items() if value is not None}


def fields(checks: dict[str, Check], value: Any, field: str = "") -> dict[str, Any]:
    """Like `known_fields`, but refuses a field that has no check, unless it is null."""
    for key, other in typed(value, dict, field).items():
        if key not in checks and other is not None:
            raise RequestError(
                f"{field}.{key}" if field else key, "is not supported by this server"
            )
    return known_fields(checks, value, field)


def typed(value: Any, kind: type[T], field: str) -> T:
    if not isinstance(value, kind):
        raise RequestError(field, f"must be {JSON_NAMES[kind]}")
    return value


def string(value: Any, field: str) -> str:
    return typed(value, str, field)


def flag(value: Any, field: str) -> bool:
    return typed(value, bool, field)


def mapping(value: Any, field: str) -> dict[str, Any]:
    return typed(value, dict, field)


def objects(value: Any, field: str) -> list[dict[str, Any]]:
    return [mapping(each, f"{field}[{at}]") for at, each in enumerate(typed(value, list, field))]


def json_object(text: str | bytes, field: str) -> dict[str, Any]:
    try:
        found = json.loads(text)
    except (ValueError, RecursionError):
        raise RequestError(field, "must be JSON") from None
    return mapping(found, field)


def number(low: float, high: float) -> Check:
    def check(value: Any, field: str) -> float:
        if type(value) not in (int, float) or not low <= value <= high:
            raise RequestError(field, f"must be a number from {low} to {high}")
        return float(value)

    return check


def integer(low: int, high: int = 2**63 - 1) -> Check:
    def check(value: Any, field: str) -> int:
        if type(value) not in (int, float) or not low <= value <= high or value % 1:
            raise RequestError(field, f"must be an integer from {low} to {high}")
        return int(value)

    return check


def one_of(*allowed: Any) -> Check:
    def check(value: Any, field: str) -> Any:
        if value not in allowed:
            raise RequestError(
                field, f"must be {' or '.join(map(json.dumps, allowed))} on this server"
            )
        return value

    return check


def unused(value: Any, field: str) -> None:
    """Accepts any value and drops it. This is the check for fields that cannot change an answer."""
