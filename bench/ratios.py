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
    ours, *others = benchmark.seconds([0, 1] if benchmark.has_baseline else [0])
    benchmark.teardown(*case)
    if not others:
        return f"{duration(ours)}; the baseline needs torch"
    (baseline,) = others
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
    if method.unit == "passes":
        return f"{1 / method(*case):.3f} tokens a pass"
    return f"{method.__name__.removeprefix('track_')}: {duration(min(method(*case)['samples']))}"


def benchmarks(names=()):
    """Yields the suite's classes: all, or those that `names` name by class or by module."""
    for module in MODULES:
        for name, kind in vars(module).items():
            wanted = not names or {name, module.__name__.rpartition(".")[2]} & set(names)
            is_own = isinstance(kind, type) and kind.__module__ == module.__name__
            if wanted and is_own and not name.startswith("_"):
                yield kind


def cases(kind):
    return itertools.product(*getattr(kind, "params", ()))


def main(names):
    print(f"vector path: {vector_paths()[0]}")
    for kind in benchmarks(names):
        compared = issubclass(kind, _Comparison)
        print(f"\n{kind.__name__}" + (f", against {kind.against}" if compared else ""))
        for case in cases(kind):
            result = (compare if compared else track)(kind(), case)
            print(f"  {' '.join(map(str, case)):24}{result}".rstrip(), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
