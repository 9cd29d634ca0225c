import shutil
from functools import cache

import pytest
import torch

from tests.heads import oracles


@pytest.fixture(scope="session")
def cases(tmp_path_factory):
    """Builds each of `oracles.CASES` once, by its name."""

    @cache
    @torch.no_grad()
    def build(name):
        return oracles.CASES[name](tmp_path_factory.mktemp("head"))

    return build


@pytest.fixture
def copied(tmp_path):
    """Copies one of the tiny trained heads."""
    return lambda head: shutil.copytree(oracles.TINY / head, tmp_path / head)
