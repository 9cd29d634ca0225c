import pytest

from treespec.targets import _free_memory
from treespec.targets._free_memory import free_bytes

GIB = 2**30
MACHINE = {
    "proc/meminfo": f"MemTotal: 99999999 kB\nMemAvailable: {20 * 2**20} kB\nActive(file): 5 kB\n",
    "proc/self/status": f"Name:\tpython\nRssAnon:\t  7 kB\nRssFile:\t {3 * 2**20} kB\n",
}


def second(folder, limit):
    stats = f"anon 1\nactive_file {GIB}\ninactive_file {GIB}\n"
    files = {"max": f"{limit}\n", "current": f"{5 * GIB}\n", "stat": stats}
    return {f"cgroup/{folder}/memory.{name}": text for name, text in files.items()}


FIRST = {
    "cgroup/memory/memory.limit_in_bytes": f"{8 * GIB}\n",
    "cgroup/memory/memory.usage_in_bytes": f"{5 * GIB}\n",
    "cgroup/memory/memory.stat": f"active_file 0\ntotal_active_file {GIB}\ntotal_inactive_file 0\n",
}


@pytest.mark.parametrize(
    ("groups", "files", "model", "expected"),
    [
        ("0::/\n", {}, 2, 18),
        ("0::/\n", {}, 9, 17),
        ("0::/\n", second("", "max"), 2, 18),
        ("0::/\n", second("", 8 * GIB), 2, 3),
        ("0::/pod/box\n", second("pod/box", "max") | second("pod", 9 * GIB), 2, 4),
        ("5:cpu,cpuacct:/x\n4:memory:/docker/abc\n0::/\n", FIRST, 2, 2),
    ],
    ids=["a machine", "mapped weights", "no limit", "a container", "its parent", "version 1"],
)
def test_the_tightest_limit_counts(tmp_path, monkeypatch, groups, files, model, expected):
    for name, text in (MACHINE | files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(_free_memory, "PROC", tmp_path / "proc")
    monkeypatch.setattr(_free_memory, "CGROUPS", tmp_path / "cgroup")
    assert free_bytes(model * GIB) == expected * GIB


def test_this_machine_has_some():
    assert 2**20 < free_bytes(0) < 2**50
