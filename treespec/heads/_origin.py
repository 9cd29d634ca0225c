"""Finds the checkpoint that a model was loaded from.

transformers records only the model's name, and not its revision, subfolder or `cache_dir`.
"""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import constants
from huggingface_hub.file_download import repo_folder_name
from safetensors import safe_open
from torch import Tensor

from treespec.heads._checkpoint import Checkpoint, read_weight_map

INDEX = "model.safetensors.index.json"
MAX_INDEX_BYTES = 2**27  # A large mixture of experts lists hundreds of thousands of tensors.
Sample = tuple[float, ...]  # a tensor's first values


def origin_of(
    model: Any, revision: str | None, subfolder: str | None, cache_dir: str | None
) -> str:
    """Returns the folder of the model's checkpoint.

    Without a `revision` or `subfolder`, it looks at the checkpoints on this machine under the
    model's name, and picks the one that matches the most of the model's weights.
    """
    name: str = model.config.name_or_path
    is_local = Path(name).is_dir()
    caches = [] if is_local else [cache_dir] if cache_dir else _caches(name)
    if revision or subfolder:
        checkpoint = Checkpoint(name, revision, subfolder, caches[0] if caches else None)
        path = checkpoint.file(INDEX) or checkpoint.file("model.safetensors")
        if path is None:
            raise ValueError(f"{name} has no safetensors at that revision or in that subfolder")
        for shard in _shards(path.parent):
            checkpoint.file(shard.name)
        return str(path.parent)
    tops = [top for each in caches for top in sorted(Path(each, _cached(name)).glob("snapshots/*"))]
    folders = _folders([Path(name)] if is_local else tops)
    if not folders and not is_local:
        # transformers would download the model again, and perhaps in another revision.
        raise ValueError(
            f"the safetensors of {name} are not in {caches[0]}. If the model was loaded with a "
            'cache_dir, name it: load_drafter("mtp", model, cache_dir=...)'
        )
    if len(folders) < 2:
        return str(folders[0]) if folders else name
    model_samples = {
        _sample(each, model.dtype) for each in model.parameters() if _is_readable(each)
    }
    samples = {folder: _samples(folder, model.dtype) for folder in folders}
    counts = {folder: len(model_samples & each) for folder, each in samples.items()}
    best = [folder for folder in folders if counts[folder] == max(counts.values())]
    if any(samples[each] != samples[best[0]] for each in best):
        raise ValueError(
            f"the model may have come from {best[0]} or from {best[-1]}. Say which, with "
            'load_drafter("mtp", model, revision=..., subfolder=...)'
        )
    return str(best[0])


def _cached(name: str) -> str:
    return repo_folder_name(repo_id=name, repo_type="model")


def _caches(name: str) -> list[str]:
    """Returns the Hub caches from which this process has mapped the model's files, and the default.

    Weights that were neither converted nor moved to a GPU are still mapped from their files.
    """
    mapped = []
    with suppress(OSError):  # Only Linux lists them.
        maps = Path("/proc/self/maps").read_text(errors="surrogateescape")
        mapped = re.findall(rf" (/.*)/{re.escape(_cached(name))}/", maps)
    return [*dict.fromkeys([*mapped, constants.HF_HUB_CACHE])]


def _folders(tops: list[Path]) -> list[Path]:
    patterns = "config.json", "*/config.json", "*/*/config.json"
    folders = [file.parent for top in tops for each in patterns for file in sorted(top.glob(each))]
    return [each for each in folders if all(shard.is_file() for shard in _shards(each))]


def _shards(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").exists() or not (folder / INDEX).exists():
        return [folder / "model.safetensors"]
    names = read_weight_map(folder / INDEX, MAX_INDEX_BYTES).values()
    return [folder / each for each in sorted(set(names))]


def _samples(folder: Path, dtype: torch.dtype) -> set[Sample]:
    """Returns each tensor's first values. Names cannot be compared, as loading changes them."""
    found = set()
    for shard in _shards(folder):
        with safe_open(shard, "pt") as file:
            parts = (file.get_slice(name) for name in file.keys())  # noqa: SIM118
            found |= {_sample(each[:1], dtype) for each in parts if each.get_shape()}
    return found


def _is_readable(weight: Tensor) -> bool:
    return type(weight.data) is Tensor and weight.ndim > 0 and not weight.is_meta


def _sample(tensor: Tensor, dtype: torch.dtype) -> Sample:
    return tuple(tensor[:1].flatten()[:16].to(dtype).tolist())
