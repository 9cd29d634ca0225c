import ctypes
import subprocess
from functools import cache
from pathlib import Path

import pytest
import torch

from treespec.cpu import _kernels

ROOT = Path(__file__).parents[2]
EMULATED = {"16 lanes": [], "16 lanes in pairs": ["-DMULTIPLIES_PAIRS"]}
BUILT = [pytest.param(name, marks=pytest.mark.builds) for name in EMULATED]


@cache
def build(name, folder):
    library = folder / f"{name}.so"
    flags = ["-shared", "-fPIC", "-O1", "-ffp-contract=off", "-Wno-psabi", *EMULATED[name]]
    includes = ["-I", ROOT / "include", "-I", ROOT / "treespec" / "cpu"]
    source = Path(__file__).with_name("sixteen_lanes.c")
    subprocess.run(["cc", *flags, *includes, source, "-o", library, "-lm"], check=True)
    return ctypes.addressof(ctypes.c_void_p.in_dll(ctypes.CDLL(str(library)), "kernels"))


@pytest.fixture(params=[*_kernels.instruction_sets(), *BUILT])
def kernels(request, tmp_path_factory):
    """Selects each instruction set that this CPU has, and then the emulated AVX-512 builds."""
    address = _kernels.instruction_sets().get(request.param)
    earlier = _kernels.use(address or build(request.param, tmp_path_factory.getbasetemp()))
    threads = torch.get_num_threads()
    yield _kernels
    _kernels.use(earlier)
    torch.set_num_threads(threads)
