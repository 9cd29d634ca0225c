"""Compiles every .pyx under treespec/. TREESPEC_SANITIZE=1 adds bounds checks and sanitizers."""

import os
import sys
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, find_packages, setup

SANITIZE = os.environ.get("TREESPEC_SANITIZE") == "1"
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"] if SANITIZE else []
# The compiler must not fuse multiply-adds, or one loop would round differently from the next.
FLAGS = ["-ffp-contract=off", "-fno-trapping-math", *(["-O1"] if SANITIZE else ["-O3", "-g0"])]
LINUX = sys.platform == "linux"
# A small call spends most of its time calling Python's C API, which is faster without the PLT.
FLAGS += ["-fno-plt"] if LINUX else []
# One copy of Cython's memoryview code serves every module.
SHARED = "treespec.core._cyutility"


def extension(name: str, source: str) -> Extension:
    return Extension(
        name,
        [source],
        include_dirs=["include", str(Path(source).parent), numpy.get_include()],
        depends=sorted(map(str, [*Path("include").rglob("*.h"), *Path(source).parent.glob("*.h")])),
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_1_25_API_VERSION")],
        extra_compile_args=FLAGS + SANITIZERS,
        extra_link_args=SANITIZERS,
    )


# Cython's workers import this file again, unless they are forked.
if __name__ == "__main__":
    sources = sorted(Path("treespec").rglob("*.pyx"))
    modules = [extension(".".join(path.with_suffix("").parts), str(path)) for path in sources]

    setup(
        packages=[
            *find_packages(include=["treespec*"]),
            "treespec.include.treespec",
            "treespec.include.treespec.detail",
        ],
        package_dir={"treespec.include.treespec": "include/treespec"},
        package_data={"": ["*.h", "*.cu", "*.cuh", "*.pyi", "*.jsonl", "capi.pxd", "py.typed"]},
        include_package_data=False,
        ext_modules=cythonize(
            [extension(SHARED, "treespec/core/_cyutility.c"), *modules],
            build_dir="build/c",
            shared_utility_qualified_name=SHARED,
            nthreads=os.cpu_count() if LINUX else 0,
            compiler_directives={
                "language_level": 3,
                "boundscheck": SANITIZE,
                "initializedcheck": SANITIZE,
                "wraparound": False,
                "cdivision": True,
                "auto_pickle": False,
                # The interpreter has a fast path for plain built-in functions.
                "binding": False,
                "embedsignature": True,
                "embedsignature.format": "clinic",
            },
        ),
        options={"build_ext": {"parallel": os.cpu_count()}},
    )
