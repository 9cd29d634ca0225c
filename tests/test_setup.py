"""What building and `make test-gpu` need of the Python that runs them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from bench import gpu_report

pytestmark = pytest.mark.large
ROOT = Path(__file__).parents[1]
# What the other tests use, and the manual does not list for `make test-gpu`.
NOT_LISTED = (
    "bitsandbytes datasets fastapi jsonschema llguidance matplotlib ml_dtypes openai PIL "
    "speculators xgrammar"
)


def test_setup_runs_where_workers_are_not_forked(tmp_path):
    (package := tmp_path / "treespec" / "core").mkdir(parents=True)
    for name in "__init__.py", "../__init__.py", "first.pyx", "second.pyx":
        (package / name).touch()
    shutil.copy(ROOT / "setup.py", tmp_path)
    default = "import multiprocessing; multiprocessing.set_start_method('forkserver')"
    (tmp_path / "sitecustomize.py").write_text(default)
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    subprocess.check_call([sys.executable, "setup.py", "--name"], cwd=tmp_path, env=environment)
    assert len([*tmp_path.glob("build/c/treespec/core/[fs]*.c")]) == 2


def test_the_gpu_parts_collect_every_gpu_test_with_only_what_the_manual_lists():
    commands = [each for stage in gpu_report.STAGES for each in stage.values()]
    paths = [word for each in commands for word in each if word.startswith("tests/")]
    code = (
        f"import sys, pytest; sys.modules |= dict.fromkeys({NOT_LISTED!r}.split()); "
        f"sys.exit(pytest.main(['-q', '--collect-only', '-m', 'gpu', *{paths}]))"
    )
    environment = os.environ | {"CI": ""}
    found = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, env=environment)
    for file in ROOT.glob("tests/*/test_*.py"):
        if "mark.gpu" in file.read_text():
            assert f"{file.relative_to(ROOT)}::" in found.decode()
