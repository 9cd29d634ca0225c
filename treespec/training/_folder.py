"""The folder that a drafter is saved in.

Each file is replaced atomically, and any mix of old and new files is a working drafter.
"""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import filelock
import safetensors.torch
from torch import Tensor

from treespec.core._files import write_whole
from treespec.drafters._storage import TABLE_FILE
from treespec.targets._fingerprint import checksum

PROGRESS_FILE, WORK_FOLDER, HEAD_FILE = "treespec-training.json", "chats", "model.safetensors"
# What file systems, file managers and killed runs leave in a folder that its owner sees as empty.
LITTER = re.compile(r"(?i)\..*|.*\.part|lost\+found|thumbs\.db|desktop\.ini")


@dataclass
class Progress:
    """The state that a later run resumes from. Its file also marks the folder as `train`'s own."""

    model: str  # a digest of the target's weights
    version: int = 1
    layers: list[int] = field(default_factory=list)  # the layers whose hidden states are stored
    table_tokens: int = 0  # how many answer tokens the saved lookup table was built from
    # One entry for each save: the minutes of training so far, and the measured tokens a pass.
    history: list[tuple[float, float]] = field(default_factory=list)


class Folder:
    def __init__(self, path: Path, progress: Progress) -> None:
        self.path, self.progress, self.table = path, progress, path / TABLE_FILE
        self.chats, self.held_out = path / WORK_FOLDER / "training", path / WORK_FOLDER / "held-out"

    @property
    def has_head(self) -> bool:
        return (self.path / "config.json").exists()

    def use_layers(self, layers: tuple[int, ...]) -> None:
        """Sets the layers whose hidden states are recorded.

        If they differ from the last run's, the stored states and the held-out chats are deleted.
        """
        if self.progress.layers != [*layers]:
            for each in self.chats.glob("*.states"):
                each.unlink()
            shutil.rmtree(self.held_out, ignore_errors=True)
            self.progress.layers = [*layers]
            self.save_progress()

    def save_head(self, config: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        """Writes the config last, since `has_head` looks only for the config."""
        write_whole(self.path / HEAD_FILE, safetensors.torch.save(tensors, {"format": "pt"}))
        # Without an index, vLLM loads every safetensors file as weights, the lookup table too.
        index = {
            "metadata": {"total_size": sum(each.nbytes for each in tensors.values())},
            "weight_map": dict.fromkeys(tensors, HEAD_FILE),
        }
        write_whole(self.path / f"{HEAD_FILE}.index.json", json.dumps(index, indent=2).encode())
        write_whole(self.path / "config.json", json.dumps(config, indent=2).encode())

    def save_progress(self) -> None:
        write_whole(self.path / PROGRESS_FILE, json.dumps(asdict(self.progress)).encode())


def check_folder(name: str | os.PathLike[str]) -> Path:
    """Returns the folder's path, after checking that it is new, empty, or from an earlier run."""
    path = Path(name).expanduser()
    if path.exists() and not path.is_dir():
        raise ValueError(f"{name} is a file, and a drafter needs a folder")
    if path.exists() and not (path / PROGRESS_FILE).exists():
        others = [each for each in os.listdir(path) if not LITTER.fullmatch(each)]
        if others:
            raise ValueError(
                f"{name} has files that treespec train did not write, such as {min(others)}, so "
                "name a new folder"
            )
    return path


@contextmanager
def opened(name: str | os.PathLike[str], model: Any) -> Iterator[Folder]:
    path, digest = check_folder(name), hashlib.sha256(repr(checksum(model)).encode()).hexdigest()
    path.mkdir(parents=True, exist_ok=True)
    folder = Folder(path, Progress(digest))
    if not (file := path / PROGRESS_FILE).exists():
        folder.save_progress()
    try:
        lock = filelock.FileLock(path / WORK_FOLDER / "lock").acquire(blocking=False)
    except filelock.Timeout:
        raise ValueError(f"another run is training in {name}") from None
    with lock:
        folder.progress = _read_progress(file)
        has_work = folder.table.exists() or any((path / WORK_FOLDER).rglob("[0-9]*.text"))
        if folder.progress.model != digest and has_work:
            raise ValueError(
                f"{name} was trained for other weights, or another dtype. Name a new folder, and "
                "give this one as the head to start from"
            )
        for each in path.rglob(f".{'[0-9a-f]' * 32}.part"):  # left by a run that was killed
            each.unlink()
        folder.progress.model = digest
        folder.save_progress()
        yield folder


def _read_progress(file: Path) -> Progress:
    try:
        progress = Progress(**json.loads(file.read_bytes()))
        progress.history = [(float(minutes), float(rate)) for minutes, rate in progress.history]
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"{file} is damaged, or comes from a newer treespec: {error}") from None
    if progress.version != 1:
        raise ValueError(f"{file} comes from a newer treespec")
    return progress
