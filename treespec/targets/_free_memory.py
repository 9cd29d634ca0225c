"""How much memory the process can still take without harm, on Linux."""

import re
from pathlib import Path

PROC, CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")
# For each version of control groups: its folder, and the names of the limit, the usage, and the
# prefix of the statistics that count a group's descendants too.
VERSIONS = {
    "": ("", "memory.max", "memory.current", ""),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def free_bytes(model_bytes: int) -> int:
    """Returns what the machine and each of the process's containers have left beside the model.

    Cached files count as free, but a checkpoint's weights may be among them, and must stay.
    """
    mapped = min(model_bytes, 1024 * _fields(PROC / "self/status")["RssFile"])
    return min([1024 * _fields(PROC / "meminfo")["MemAvailable"], *_free_in_groups()]) - mapped


def _free_in_groups() -> list[int]:
    found = []
    for line in (PROC / "self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if (version := "memory" if "memory" in controllers.split(",") else controllers) in VERSIONS:
            top, limit, usage, prefix = VERSIONS[version]
            # A container may see only the last of these groups, as its root.
            for group in Path(path), *Path(path).parents:
                folder = CGROUPS / top / group.relative_to("/")
                if (folder / limit).exists() and (most := (folder / limit).read_text()) != "max\n":
                    stats = _fields(folder / "memory.stat")
                    cached = stats[f"{prefix}active_file"] + stats[f"{prefix}inactive_file"]
                    found.append(int(most) - int((folder / usage).read_text()) + cached)
    return found


def _fields(file: Path) -> dict[str, int]:
    pairs = re.findall(r"^(\w+):?\s+(\d+)", file.read_text(), re.MULTILINE)
    return {name: int(value) for name, value in pairs}
