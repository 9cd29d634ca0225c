"""Runs all that needs a GPU, and ends with one table: ``python -m bench.gpu_report [PART...]``.

A part that fails does not stop the others. Each part's whole output is kept in build/gpu.
"""

import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import perf_counter

LOGS, LIMIT_SECONDS, MAX_WORKERS = Path("build/gpu"), 600, 16
DOCTOR = [sys.executable, "-m", "treespec", "doctor"]


def module(name):
    return [sys.executable, "-m", name]


def tests(*folders):
    paths = [f"tests/{each}" for each in folders]
    return [*module("pytest"), "-q", "-m", "gpu or kernels", "--durations=10", *paths]


def sanitized(tool):
    """Runs the doctor's checks. Its timing loops would take many minutes under racecheck."""
    checks = "from treespec.cli._doctor import run; exit(run(None, is_timed=False))"
    options = "--tool", tool, "--error-exitcode", "1"
    return ["compute-sanitizer", *options, sys.executable, "-c", checks]


CORE = "core", "cuda", "formats/test_layouts.py", "hardening", "drafters", "planning"
# The parts of one stage run side by side, so a part that is timed has a stage to itself. The core's
# kernels come first.
STAGES = [
    {"doctor": DOCTOR},
    {"kernels": tests(*CORE), "ops": tests("ops")},
    {"calls": module("bench.gpu_calls")},
    {
        "models": tests("targets"),
        "graphs": tests("decode"),
        "engine": tests("hf", "engine"),
        "heads": tests("heads", "integrations", "training"),
    },
    {"steps": module("bench.gpu_model")},
    {"costs": module("bench.costs")},
    {"memcheck": sanitized("memcheck"), "racecheck": sanitized("racecheck")},
]


def run_part(name, command, workers):
    """Runs a part. Returns whether it passed, and its rows of the table."""
    if not shutil.which(command[0]):
        return True, [f"| {name} | not run: {command[0]} is not installed |"]
    environment, log, start = dict(os.environ), LOGS / f"{name}.log", perf_counter()
    if is_test := "pytest" in command:
        command, environment["OMP_NUM_THREADS"] = [*command, "-n", str(workers)], "1"
    with log.open("w") as output:
        # `timeout` also stops the processes that the command has started.
        limited = ["timeout", str(LIMIT_SECONDS), *command]
        status = subprocess.call(limited, stdout=output, stderr=output, env=environment)
    seconds, lines = perf_counter() - start, log.read_text(errors="replace").splitlines()
    if is_test:
        details = re.findall(r"\d+ (?:passed|failed|skipped|errors?)", "".join(lines[-1:]))
    else:
        details = [line.partition("SUMMARY: ")[2] for line in lines if "SUMMARY: " in line]
    verdict = "passes" if status == 0 else f"FAILED with status {status}, see {log}"
    row = f"| {name} | {', '.join([verdict, *details, f'{seconds:.0f} s'])} |"
    print(row, file=sys.stderr, flush=True)
    figures = [line for line in lines if re.match(r"\| (?!Part \|)", line)]
    return status == 0, [*figures * (command[0] == sys.executable and not is_test), row]


def main(names):
    known = [name for stage in STAGES for name in stage]
    if unknown := set(names) - set(known):
        sys.exit(f"there is no part {min(unknown)}; the parts are {', '.join(known)}")
    LOGS.mkdir(parents=True, exist_ok=True)
    results, cores = [], min(MAX_WORKERS, os.cpu_count())
    for stage in STAGES:
        if parts := {name: each for name, each in stage.items() if name in (names or known)}:
            workers = [max(1, cores // len(parts))] * len(parts)
            with ThreadPoolExecutor(len(parts)) as pool:
                results += pool.map(run_part, parts, parts.values(), workers)
    print("\n| Part | Result |", "|---|---|", *(r for _, rows in results for r in rows), sep="\n")
    return int(not all(passed for passed, _ in results))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
