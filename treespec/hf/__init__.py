"""Tree decoding for transformers models: a faster `generate` with the same output."""

try:
    from treespec import targets as _  # noqa: F401 - first, to check transformers' version
    from treespec.hf._generate import generate, tree_decoding
except ModuleNotFoundError as error:
    if error.name not in ("torch", "transformers"):
        raise
    raise ImportError(
        f"treespec.hf needs {error.name}: install treespec's extra `hf`, "
        'with `pip install ".[hf]"` in its checkout'
    ) from error

from treespec.decode import BatchDrafter
from treespec.decode._request import Request
from treespec.decode._stats import Stats
from treespec.engine._engine import Engine
from treespec.heads._draft_model import ModelDrafter
from treespec.heads._drafter import load_drafter
from treespec.hf._enable import disable, enable
from treespec.hf._prepack import prepack
from treespec.training._train import train

__all__ = [
    "BatchDrafter",
    "Engine",
    "ModelDrafter",
    "Request",
    "Stats",
    "disable",
    "enable",
    "generate",
    "load_drafter",
    "prepack",
    "train",
    "tree_decoding",
]
