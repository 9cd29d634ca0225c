"""Finding lists by name in JSON, Python, YAML or a command line. Nothing is evaluated."""

import ast
import json
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from treespec.core._choices import MAX_PATHS
from treespec.core._literals import MAX_TEXT, read_lists, read_number
from treespec.planning._plan import MAX_DEPTH

MAX_SETTINGS = 2**18  # characters of Python or YAML, whose parsers are slow and hungry
MAX_NESTING = 32
MAX_NUMBERS = 300_000  # of rates or costs
TOO_DEEP = f"it may nest at most {MAX_NESTING} deep"

_START = re.compile(
    r"""(^|[=:]) *+["']?[\[{(]\s*+["'\[({\d.+\-#/\]]|^ *+- ++[\d.\[-]|: *+(\n ++\S|&\w)""", re.M
)
_TYPOGRAPHY = str.maketrans("\u2018\u2019\u201c\u201d\u2212\xa0", "''\"\"- ", "\ufeff\u200b")
COMMENT = re.compile(r"(#|//).*")
NAME = re.compile(r"""\s*+["']?[^\W\d][\w.]*+["']? *+[=:]""")
_SLASH_COMMENT = re.compile(r"""("(?:[^"\\\n]|\\.)*+"?|'[^'\n]*+')|(?<!:)//.*""")
_FLAG = re.compile(r"""--([\w-]++)[=\s]++(?:"([^"]*+)"|'([^']*+)'|([\[(][^-]*[\])]))""")


class Pairs(list[tuple[str, Any]]):
    """A mapping's items. A dict would hide a key that comes twice."""


class PastLimit(ValueError):
    """No other parser needs to try."""


def plain(text: str) -> str:
    """Without what word processors and chat windows add."""
    return re.sub(r"```\w*", "", text if text.isascii() else text.translate(_TYPOGRAPHY))


def is_document(text: str) -> bool:
    """Or else it is a table, or a few typed numbers."""
    return bool(_START.search(text))


def entries(text: str, what: str, most: int = MAX_TEXT // 3) -> list[tuple[tuple[str, ...], Any]]:
    """Every value, after the keys that lead to it. A text that is one list has no keys."""
    try:
        lists, commas = sum(map(text.count, "[{:")), text.count(",")
        if lists > 2 * MAX_PATHS:
            raise PastLimit(f"it may hold at most {2 * MAX_PATHS} lists and keys")
        if commas > min(most, MAX_NUMBERS + MAX_DEPTH * lists):
            raise PastLimit(f"it may hold at most {MAX_NUMBERS} numbers, outside a tree's paths")
        return list(_walk(_parse(text), ()))
    except ValueError as error:
        raise ValueError(f"{what}: {error}") from None


def value_of(text: str, what: str, key: str) -> Any:
    """That of the outermost such key, or else the document's only one."""
    found = entries(text, what, MAX_NUMBERS)
    if named := [(keys, value) for keys, value in found if keys and re.fullmatch(key, keys[-1])]:
        outermost = min(len(keys) for keys, _ in named)
        rivals = [(".".join(keys), value) for keys, value in named if len(keys) == outermost]
        return only_one(rivals, what, "keep one")
    value = found[0][1]
    if type(value) is Pairs and not all(name.strip().isdigit() for name, _ in value):
        if len(value) > 1:
            raise ValueError(f'{what}: expected the key "{what}", got {names_in(value)}')
        return found[1][1]
    return value


def only_one(rivals: list[tuple[str, Any]], what: str, remedy: str) -> Any:
    if any(value != rivals[0][1] for _, value in rivals):
        raise ValueError(f"{what} could be any of {names_in(rivals)}: {remedy}")
    return rivals[0][1]


def names_in(pairs: Any) -> str:
    names = [name[:60] or "(unnamed)" for name, _ in pairs[:40]]
    return ", ".join(names + ["..."] * (len(pairs) > 40)) or "none"


def _parse(text: str) -> Any:
    faults = []
    parsers = {"JSON": _json, "a list": _list, "Python": _python, "YAML": _yaml, "flags": _flags}
    for name, parse in parsers.items():
        try:
            if isinstance(value := parse(text), list):
                return value
        except (RecursionError, MemoryError):
            raise PastLimit(TOO_DEEP) from None
        except PastLimit:
            raise
        except (ValueError, SyntaxError) as error:
            faults.append(f"\n  as {name}: {str(error).removeprefix('it: ')}")
    raise ValueError("it cannot be read" + "".join(faults))


def _walk(value: Any, keys: tuple[str, ...], depth: int = 0) -> Iterator[Any]:
    if depth > MAX_NESTING:
        raise PastLimit(TOO_DEEP)
    if isinstance(value, str) and re.match(r"\s*[\[({]", value) and len(value) <= MAX_SETTINGS:
        with suppress(ValueError):  # Engines keep lists, and whole settings, in strings.
            value = (_json if "{" in value else _list)(value)
    yield keys, value
    if isinstance(value, Pairs):
        for key, item in value:
            yield from _walk(item, (*keys, key), depth + 1)
    elif isinstance(value, list) and value and isinstance(value[0], Pairs):
        for at, item in enumerate(value):
            yield from _walk(item, (*keys, str(at)), depth + 1)


def _json(text: str) -> Any:
    return json.loads(text, object_pairs_hook=Pairs)


def _list(text: str) -> Any:
    """One list of any length, as `Topology.from_choices` reads it."""
    name = re.search(r"""(?m)^[\s{"']*+([\w.-]++)["']?\s*+[=:]""", text.partition("[")[0][-999:])
    items = read_lists(text, "it", MAX_PATHS)
    return Pairs([(name[1], items)]) if name else items


def _small(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    def checked(text: str) -> Any:
        if len(text) > MAX_SETTINGS:
            raise ValueError(f"it may have at most {MAX_SETTINGS // 1024} KiB")
        return parse(text)

    return checked


@_small
def _python(text: str) -> Any:
    """Its keyword arguments and assignments, or its one expression.

    A name that is assigned again, or whose value may be changed in place, gives no value.
    """
    with warnings.catch_warnings(action="ignore"):
        module = ast.parse(_SLASH_COMMENT.sub(r"\1", text).strip(), "the text")
    keywords, assigned, writes, lines = Pairs(), Pairs(), Counter[str](), {}
    for node in ast.walk(module):
        written: list[ast.expr] = []
        match node:
            case ast.Module([ast.Expr(ast.Dict() | ast.List() | ast.Tuple() as value)]):
                return _literal(value)
            case ast.keyword(str(name), value):
                keywords.append((name, _literal(value)))
            case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                assigned.append((_name_of(target), _literal(value)))
            case ast.Call(ast.Attribute(owner)):
                written = [owner]
            case ast.Name(ctx=ast.Store() | ast.Del()) | ast.Attribute(ctx=ast.Store() | ast.Del()):
                written = [node]
            case ast.Subscript(owner, _, ast.Store() | ast.Del()):
                written = [node, owner] if _name_of(node) else [owner]
        for each in written:
            while isinstance(each, ast.Subscript) and not _name_of(each):
                each = each.value
            writes[_name_of(each)] += 1
            lines[_name_of(each)] = each.lineno
    for at, (name, held) in enumerate(assigned):
        if writes[name] > 1 and isinstance(held, list):  # Whoever reads it then refuses it.
            change = f"a change at line {lines[name]}"
            spoiled = Pairs([(change, change)]) if isinstance(held, Pairs) else [[change]]
            assigned[at] = name, spoiled
    return Pairs(assigned + keywords) or None


def _name_of(target: ast.expr) -> str:
    match target:
        case ast.Name(name) | ast.Attribute(_, name) | ast.Subscript(_, ast.Constant(str(name))):
            return name
    return ""


def _literal(node: ast.expr | None) -> Any:
    match node:
        case ast.Constant(value):
            return value
        case ast.List(items) | ast.Tuple(items):
            return [_literal(item) for item in items]
        case ast.Dict(keys, values):
            names = (key.id if isinstance(key, ast.Name) else str(_literal(key)) for key in keys)
            return Pairs(zip(names, map(_literal, values), strict=True))
        case ast.UnaryOp(ast.USub(), ast.Constant(int(number) | float(number))):
            return -number
    return node and f"the code at line {node.lineno}"  # It shows in a message, if it is needed.


@_small
def _yaml(text: str) -> Any:
    import yaml

    loader, depth, left = getattr(yaml, "CSafeLoader", yaml.SafeLoader), 0, MAX_SETTINGS

    def convert(node: Any) -> Any:
        nonlocal left
        left -= max(2, len(node.value) if isinstance(node, yaml.ScalarNode) else 0)
        if left < 0:
            raise PastLimit(f"its aliases expand past the limit of {MAX_SETTINGS // 1024} KiB")
        if isinstance(node, yaml.ScalarNode):
            number = read_number(node.value)
            return None if node.tag.endswith(":null") else node.value if number is None else number
        if isinstance(node, yaml.MappingNode):
            return Pairs((str(convert(key)), convert(value)) for key, value in node.value)
        if node.value and str(node.value[0].value)[:1] == "(":  # YAML cuts tuples at their commas.
            return f"[{','.join(str(convert(each)) for each in node.value)}]"
        return [convert(each) for each in node.value]

    try:
        for event in yaml.parse(text, loader):  # The C composer would overflow its stack.
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_NESTING:
                raise PastLimit(TOO_DEEP)
        documents = [convert(each) for each in yaml.compose_all(text, loader)]
    except yaml.YAMLError as error:
        raise ValueError(
            " ".join(str(error).replace('in "<unicode string>", ', "").split())
        ) from None
    return documents[0] if len(documents) == 1 else documents


@_small
def _flags(text: str) -> Any:
    return Pairs((name, "".join(value)) for name, *value in _FLAG.findall(text)) or None
