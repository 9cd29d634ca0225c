"""Imports point one way."""

import re
from pathlib import Path

import pytest

import treespec

LAYERS = [
    "cli",
    "hf",
    "heads",
    "modeling",
    "decode",
    "ops",
    "drafters",
    "formats",
    "planning",
    "core",
    "cuda",
]


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_those_below_it(layer):
    files = [*Path(treespec.__path__[0], layer).glob("*.p[yx]*")]
    source = "".join(file.read_text() for file in files)
    imported = set(re.findall(r"(?:from|import) treespec\.(\w+)", source))
    for names in re.findall(r"from treespec import (.+)", source):
        imported |= set(re.findall(r"\w+", names)) & set(LAYERS)
    assert imported
    assert imported <= {*LAYERS[LAYERS.index(layer) :], "capi", "_include"}
