"""Builds the Cython modules beside it: ``python setup.py build_ext --inplace``."""

from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

import treespec

# The C compiler needs treespec.h. There is no library to link.
modules = [
    Extension(source.stem, [source.name], include_dirs=[treespec.get_include()])
    for source in Path().glob("*.pyx")
]
# Cython needs capi.pxd, which it would not find by itself in an editable install.
above_package = str(Path(treespec.__file__).parents[1])
setup(ext_modules=cythonize(modules, include_path=[above_package]), py_modules=[])
