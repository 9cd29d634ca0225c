"""Imports point one way."""

import re
from collections import Counter
from pathlib import Path

import pytest

import treespec

LAYERS = [
    "cli",
    "serving",
    "hf",
    "training",
    "engine",
    "generation",
    "integrations",
    "heads",
    "targets",
    "decode",
    "ops",
    "cpu",
    "speculation",
    "drafters",
    "formats",
    "planning",
    "core",
    "cuda",
]


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_those_below_it(layer):
    files = [*Path(treespec.__path__[0], layer).rglob("*.p[yx]*")]
    files = [file for file in files if file.suffix != ".pyc"]
    source = "".join(file.read_text() for file in files)
    imported = set(re.findall(r"(?:from|import) treespec\.(\w+)", source))
    for names in re.findall(r"from treespec import (.+)", source):
        imported |= set(re.findall(r"\w+", names)) & set(LAYERS)
    assert imported
    assert imported <= {*LAYERS[LAYERS.index(layer) :], "capi", "_include"}


def test_every_folder_is_a_layer():
    folders = Path(treespec.__path__[0]).glob("*/__init__.py")
    assert {each.parent.name for each in folders} == set(LAYERS)


def test_one_name_means_one_class():
    """`ops` has the core's `Tree` and `Accepted` again, as classes that torch can trace."""
    root = Path(treespec.__path__[0])
    source = "".join(file.read_text() for file in [*root.rglob("*.py"), *root.rglob("*.pyx")])
    counts = Counter(re.findall(r"^(?:cdef )?class _?(\w+)", source, re.MULTILINE))
    assert {name for name, count in counts.items() if count > 1} == {"Tree", "Accepted"}


def test_the_private_names_of_transformers_are_in_one_file():
    """Any other private name that is read must be one that treespec defines, or another library."""
    root = Path(treespec.__path__[0])
    sources = {file: file.read_text() for file in root.rglob("*.py")}
    del sources[root / "targets" / "_transformers.py"]
    everything = "".join(sources.values()) + "".join(f.read_text() for f in root.rglob("*.pyi"))
    ours = set(re.findall(r"(?:def|class) (_\w+)|self\.(_\w+)|\n    (_\w+):", everything))
    others = {"_C", "_dynamo", "_forward_hooks", "_forward_pre_hooks", "_orig_mod", "_hf_hook"}
    others |= {"_buffers", "_torchdynamo_orig_callable", "_replace", "_treespec_memories"}
    others |= {"_takes_trees"}  # ours, set through vars()
    others |= {"_parameters", "_version", "_compiled_call_impl", "_schema", "_norm", "_modules"}
    others |= {"_old_forward", "_python_dispatch", "_grouped_mm"}
    others |= {"_get_current_function_mode_stack", "_get_current_dispatch_mode_stack"}
    others |= {"_global_forward_hooks", "_global_forward_pre_hooks"}
    for file, source in sources.items():
        if file.relative_to(root).parts[0] in ("hf", "engine", "generation", "heads", "targets"):
            code = re.sub(r"from \S+ import|torch\._C\.\w+", "", source)
            used = set(re.findall(r"[.\"](_[a-z]\w+)", code))
            assert not used - {name for pair in ours for name in pair} - others, file
