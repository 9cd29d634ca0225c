import doctest
import pkgutil
from importlib import import_module
from pathlib import Path

import treespec


def test_every_example_in_a_docstring_runs():
    names = [module.name for module in pkgutil.walk_packages(treespec.__path__, "treespec.")]
    # The first runs the command line, and the others import SGLang.
    left_out = "treespec.__main__", "treespec.integrations.sglang._"
    modules = [import_module(name) for name in names if not name.startswith(left_out)]
    results = [doctest.testmod(module, extraglobs=vars(treespec)) for module in modules]
    files = [
        file for file in Path(treespec.__path__[0]).rglob("*.py*") if file.suffix in (".py", ".pyx")
    ]
    assert sum(each.failed for each in results) == 0
    assert sum(each.attempted for each in results) >= sum(
        f.read_text().count(">>> ") for f in files
    )
