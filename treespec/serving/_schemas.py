"""The limits on a JSON schema, and the types that a tool's schema gives its arguments."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from treespec.serving._checks import RequestError, mapping

Tool = dict[str, Any]
MAX_SCHEMA_BYTES, MAX_SCHEMA_DEPTH = 2**18, 64
MAX_ALTERNATIVES = 64  # that are looked at to find one argument's types
# Text that fits none of an argument's types stays a string, so that type needs no entry.
TYPES = {dict: "object", list: "array", int: "integer", float: "number", bool: "boolean"}
TYPES |= {type(None): "null"}


class Schema(NamedTuple):
    value: dict[str, Any]
    is_strict: bool  # whether it is refused if some of it cannot be enforced
    field: str


def checked_schema(value: Any, field: str) -> dict[str, Any]:
    level: list[Any] = [mapping(value, field)]
    for _ in range(MAX_SCHEMA_DEPTH):
        members = (each.values() if isinstance(each, dict) else each for each in level)
        level = [each for some in members for each in some if isinstance(each, dict | list)]
    if level:
        raise RequestError(field, f"may be nested at most {MAX_SCHEMA_DEPTH} levels deep")
    if len(json.dumps(value)) > MAX_SCHEMA_BYTES:
        raise RequestError(field, f"may have at most {MAX_SCHEMA_BYTES} bytes")
    return dict(value)


def arguments_schema(tool: Tool) -> Schema:
    function, nothing = tool["function"], {"properties": {}, "additionalProperties": False}
    value = {"type": "object"} | (function.get("parameters") or nothing)
    return Schema(value, bool(function.get("strict")), "tools")


def with_plain_types(tool: Tool) -> Tool:
    """Returns the tool with a `type` for each argument, as transformers follows no `$ref`."""
    root, properties = tool["function"].get("parameters") or {}, dict[str, Any]()
    for each in _alternatives(root, root):
        if isinstance(each.get("properties"), dict):
            properties |= {
                name: {"type": _types(s, root)} for name, s in each["properties"].items()
            }
    return {"name": tool["function"]["name"], "parameters": {"properties": properties}}


def _types(schema: Any, root: dict[str, Any]) -> list[Any]:
    found: list[Any] = []
    for each in _alternatives(schema, root):
        values = _as_list(each.get("enum")) + [each.get("const")] * ("const" in each)
        found += _as_list(each.get("type")) or [TYPES.get(type(v), "string") for v in values]
        found += ["null"] * bool(each.get("nullable"))
    # "1" is read as a boolean only if it cannot be a number.
    return sorted(found or [*TYPES.values(), "string"], key=lambda each: each == "boolean")


def _alternatives(schema: Any, root: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields the schema, and those that it refers to or combines."""
    found = [schema]
    for _, each in zip(range(MAX_ALTERNATIVES), found, strict=False):
        if isinstance(each, dict):
            yield each
            found += [one for key in ("anyOf", "oneOf", "allOf") for one in _as_list(each.get(key))]
            with suppress(LookupError, TypeError, AttributeError):
                target = root
                for key in each["$ref"].split("/")[1:]:
                    target = target[key.replace("~1", "/").replace("~0", "~")]
                found.append(target)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
