"""The manual's examples run, and print what it says they do."""

import doctest
import re
import shlex
import subprocess
import tomllib
from contextlib import ExitStack
from pathlib import Path

import pytest

import treespec
from tests.cli.servers import SCRIPT, Server
from tests.heads.test_decoding import TINY, load_target
from tests.hf.tiny import PROMPT
from treespec.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(python|pycon|console|sh)\n(.*?)^```", re.DOTALL | re.MULTILINE)
pytestmark = pytest.mark.large


def readers_own_head():
    inputs = {"input_ids": PROMPT}
    return {"model": load_target(), "inputs": inputs, "name": str(TINY / "eagle3")}


GIVEN = {"heads.md": readers_own_head}


def run_command(words, cleanup):
    """Returns the address of a server, if it started one."""
    if words[0] == "pip":  # .ci/package installs the wheel.
        extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        assert set(re.findall(r"\w+", words[-1])) <= set(extras["optional-dependencies"])
    elif words[:2] == ["treespec", "serve"]:
        server = Server([SCRIPT, *words[1:], "--port", "0"], words[2], Path("server.log"))
        cleanup.callback(server.stop)
        return server.connect()
    elif words[:2] == ["treespec", "train"]:
        assert main([*words[1:], "--minutes", "0.05"]) == 0
    elif words[0] != "sglang":  # tests/sglang runs that one.
        shorter = ["--every", "9"] * (words[1] == "bench") + ["--max-new-tokens", "4"]
        assert main([*words[1:], *shorter]) == 0
    return None


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.name
)
def test_examples(page, capsys, tmp_path, monkeypatch):
    names, address = GIVEN.get(page.name, dict)(), ""
    monkeypatch.chdir(tmp_path)
    with ExitStack() as cleanup:
        for language, code in BLOCK.findall(page.read_text()):
            if language == "python":
                exec(code.replace("http://127.0.0.1:8000", address), names)
            elif language == "pycon":
                test = doctest.DocTestParser().get_doctest(code, names, page.name, None, 0)
                assert doctest.DocTestRunner().run(test, clear_globs=False).failed == 0
                names = test.globs
            elif language == "sh":
                for line in code.splitlines():
                    address = run_command(shlex.split(line, comments=True), cleanup) or address
            else:
                command, _, printed = code.partition("\n")
                capsys.readouterr()
                assert main(shlex.split(command.removeprefix("$ treespec"))) == 0
                assert capsys.readouterr().out == printed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_files_and_targets_that_a_page_names_exist(page):
    for target in re.findall(r"`make ([\w-]+)", page.read_text()):
        subprocess.run(["make", "--dry-run", target], cwd=ROOT, check=True, capture_output=True)
    for path in re.findall(r"`(\w+/[\w/]+\.pyx?)`", page.read_text()):
        assert (ROOT / path).exists() or (ROOT / "treespec" / path).exists(), path


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        headings = re.findall(
            r"^#+ (.*)", (page.parent / (target or page.name)).read_text(), re.MULTILINE
        )
        assert anchor in [
            "",
            *(re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings),
        ]


def test_the_api_page_has_every_public_name():
    listed = set(re.findall(r"\w+", (ROOT / "docs" / "api.md").read_text()))
    assert set(treespec.__all__) <= listed
