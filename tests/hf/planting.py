"""Planting a bug, to see that a test can fail."""

import inspect
import textwrap


def plant(monkeypatch, function, right, wrong):
    """Replaces one piece of the function's source, until the test ends."""
    source, names = textwrap.dedent(inspect.getsource(function)), {}
    assert source.count(right) == 1
    exec(source.replace(right, wrong), function.__globals__, names)
    monkeypatch.setattr(function, "__code__", names[function.__name__].__code__)
