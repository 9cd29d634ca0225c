"""The GPU cases of the asv suite, as rows of a table: ``python -m bench.gpu_calls``."""

import itertools

from bench.ratios import compare
from bench.suite import gpu
from treespec.cli._doctor import print_row

COMPARISONS = {
    "`prefix_tree`": gpu.DevicePrefixTree,
    "`pack_beams` and `attention_mask`": gpu.DevicePackAndMask,
    "a large mask": gpu.DeviceMask,
    "the core's whole step": gpu.WholeStep,
}


def main():
    for name, kind in COMPARISONS.items():
        for case in itertools.product(*kind.params):
            part = ", ".join([name, *map(str, case), f"against {kind.against}"])
            print_row(part, compare(kind(), case))


if __name__ == "__main__":
    main()
