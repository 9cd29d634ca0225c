"""Prints each comparison of the asv suite, both sides timed in one run on one thread.

``python -m bench.ratios [NAME...]`` takes the modules or classes of bench/suite to run.
"""

import itertools
import math
import sys

from bench.suite import accepting, building, drafting, engines, floors, gpu
from bench.suite._comparison import _Comparison
from treespec.core._scan import vector_paths

MODULES = [building, accepting, engines, floors, drafting, gpu]


def duration(seconds):
    unit = min(2, max(0, int(math.log10(seconds * 1e9) // 3)))
    return f"{seconds * 1e9 / 1000**unit:7.3g} {['ns', 'us', 'ms'][unit]}"


def compare(benchmark, case):
    try:
        benchmark.setup(*case)
    except NotImplementedError as reason:
        return f"skipped: {reason}"
    ours, baseline = benchmark.seconds()
    benchmark.teardown(*case)
    times = f"{duration(ours)} against {duration(baseline)}"
    if benchmark.at_least:
        ratio, bound = baseline / ours, benchmark.at_least
        verdict = "met" if ratio >= bound else "MISSED"
        return f"{times} {ratio:7.1f}x faster   target {bound}x: {verdict}"
    ratio, bound = ours / baseline, benchmark.at_most
    verdict = (
        f"target {bound}x: {'met' if ratio <= bound else 'MISSED'}" if bound < math.inf else ""
    )
    return f"{times} {ratio:7.2f}x as long  {verdict}"


def track(benchmark, case):
    method = next(getattr(benchmark, name) for name in dir(benchmark) if name.startswith("track_"))
    return f"{method.__name__.removeprefix('track_')}: {method(*case):.3f} {method.unit}"


def main(names):
    print(f"vector path: {vector_paths()[0]}")
    for module in MODULES:
        for name, kind in vars(module).items():
            wanted = not names or {name, module.__name__.rpartition(".")[2]} & set(names)
            is_own = isinstance(kind, type) and kind.__module__ == module.__name__
            if not (wanted and is_own) or name.startswith("_"):
                continue
            compared = issubclass(kind, _Comparison)
            print(f"\n{name}, against {kind.against}" if compared else f"\n{name}")
            for case in itertools.product(*getattr(kind, "params", ())):
                result = (compare if compared else track)(kind(), case)
                print(f"  {' '.join(map(str, case)):24}{result}".rstrip(), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
