"""Loads a model to serve. It takes the same model names as transformers' own server."""

from pathlib import Path
from typing import Any

from transformers.cli.serving.model_manager import ModelLoader

from treespec import drafters, hf
from treespec.heads._checkpoint import Checkpoint
from treespec.heads._drafter import table_for


def load(
    name: str, device: str, dtype: str, head: str | None, learns: bool
) -> tuple[Any, Any, Any]:
    """Returns the model, its processor and its drafter.

    With `learns`, all requests share one lookup drafter, which learns from each of them.
    """
    path = Path(name)
    # transformers names a GGUF file as FOLDER:FILE.
    source = f"{path.parent}:{path.name}" if path.suffix == ".gguf" and path.is_file() else name
    try:
        model, processor = ModelLoader(device=device, dtype=dtype).load_model_and_processor(source)
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot load the model {name}: {error}") from error
    lookup = drafters.Merged() if learns else None
    if learns and head not in (None, "mtp") and (table := table_for(Checkpoint(str(head)), model)):
        lookup = table._variant(keeps_learning=True)
    drafter = lookup if head is None else hf.load_drafter(head, model, lookup=lookup or True)
    return model, processor, drafter
