"""A benchmark's version, which tells asv when its stored results no longer compare.

asv's own version covers only the benchmark's method and its `setup`, which all of ours share.
"""

import ast
import hashlib
from collections import defaultdict
from functools import cache
from pathlib import Path


@cache
def _definitions():
    """The suite's top-level classes, functions and constants by name, without their docstrings."""
    found = defaultdict(list)
    for file in sorted({*Path(__file__).parent.glob("*.py")} - {Path(__file__)}):
        module = ast.parse(file.read_bytes())
        for node in ast.walk(module):
            if isinstance(node, ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node):
                del node.body[0]
        for node in module.body:
            if isinstance(node, ast.ClassDef | ast.FunctionDef):
                found[node.name].append(node)
            elif isinstance(node, ast.Assign):
                for name in _names_in(node.targets[0]):
                    found[name].append(node)
    return found


def _names_in(node):
    return {getattr(each, "id", getattr(each, "attr", "")) for each in ast.walk(node)} - {""}


def version_of(name):
    """A digest of the class with this name, and of all the suite's code that it can reach."""
    waiting, seen, code = {name}, set(), set()
    while waiting:
        seen.add(name := waiting.pop())
        for node in _definitions().get(name, ()):
            code.add(ast.unparse(node))
            waiting |= _names_in(node) - seen
    return hashlib.sha256("\n".join(sorted(code)).encode()).hexdigest()
