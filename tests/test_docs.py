"""The manual's examples run, and print what it says they do."""

import doctest
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import treespec
from tests.heads.test_decoding import TINY, load_target
from tests.hf.tiny import PROMPT
from treespec.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(python|pycon|console)\n(.*?)^```", re.DOTALL | re.MULTILINE)
pytestmark = pytest.mark.large


def readers_own_model():
    """What the README's first example takes for granted."""
    follows = np.arange(400)
    follows[[7, 101, 102, 203, 204]] = 101, 102, 203, 204, 9
    return {
        "model": lambda tokens, *_: np.eye(400)[follows[tokens]],
        "cache": np.zeros((64, 8)),
        "past": 20,
    }


def readers_own_head():
    inputs = {"input_ids": PROMPT}
    return {"model": load_target(), "inputs": inputs, "name": str(TINY / "eagle3")}


GIVEN = {"README.md": readers_own_model, "heads.md": readers_own_head}


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.name
)
def test_examples(page, capsys):
    names = GIVEN.get(page.name, dict)()
    for language, code in BLOCK.findall(page.read_text()):
        if language == "python":
            exec(code, names)
        elif language == "pycon":
            test = doctest.DocTestParser().get_doctest(code, names, page.name, None, 0)
            assert doctest.DocTestRunner().run(test, clear_globs=False).failed == 0
            names = test.globs
        else:
            command, _, printed = code.partition("\n")
            capsys.readouterr()
            assert main(shlex.split(command.removeprefix("$ treespec"))) == 0
            assert capsys.readouterr().out == printed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE)
        assert anchor in [
            "",
            *(re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings),
        ]


def test_the_api_page_has_every_public_name():
    listed = set(re.findall(r"\w+", (ROOT / "docs" / "api.md").read_text()))
    assert set(treespec.__all__) <= listed
