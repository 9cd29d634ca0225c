"""Stored pickles name `Stats` by this module."""

from treespec.decode._stats import Stats

__all__ = ["Stats"]
