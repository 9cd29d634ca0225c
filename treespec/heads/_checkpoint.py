"""Reading a head's settings and tensors. None of a checkpoint's code is ever run."""

import json
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors.torch
import torch
from torch import Tensor

LARGEST_CONFIG = 2**20  # in bytes
REQUIRED: Any = object()


class Settings:
    """One object of a config. It notes which keys were read, so that no other goes unnoticed."""

    def __init__(self, values: dict[str, Any], prefix: str = "") -> None:
        self.values, self.prefix, self.known = values, prefix, set[str]()

    def __contains__(self, name: str) -> bool:
        return self.values.get(name) is not None

    def get(self, name: str, kind: type, default: Any = REQUIRED) -> Any:
        self.known.add(name)
        if name not in self:
            if default is REQUIRED:
                raise ValueError(f"its config has no {self.prefix}{name}")
            return default
        value = self.values[name]
        if (type(value) is int and not 0 <= value < 2**31) or type(value) is not kind:
            wanted = {bool: "true or false", int: "a count", str: "a string", list: "a list"}
            what = wanted.get(kind, "an object")
            raise ValueError(f"its {self.prefix}{name} must be {what}, got {value!r:.60}")
        return value

    def part(self, name: str, default: Any = REQUIRED) -> "Settings":
        return Settings(self.get(name, dict, default), f"{self.prefix}{name}.")

    def require(self, **only: Any) -> None:
        """For switches of which one value is built."""
        for name, value in only.items():
            if self.get(name, type(value), value) != value:
                raise ValueError(f"treespec has no {self.prefix}{name}={self.values[name]!r}")

    def refuse_others(self, *harmless: str, only_true: bool = False) -> None:
        """An unknown key that is set may change what the head computes. A transformers config
        carries many leftovers, so there `only_true` counts just the switches that are on.
        """
        for name, value in self.values.items():
            is_set = value is True if only_true else bool(value)
            if is_set and name not in {*self.known, *harmless} and not name.startswith("_"):
                raise ValueError(f"its switch {self.prefix}{name}={value!r:.60} is unknown")


class Checkpoint:
    """A folder, or a name on the Hub. Its tensors are fetched only when asked for."""

    def __init__(self, name: str) -> None:
        self.name, self.is_local = name, Path(name).is_dir()

    def settings(self) -> Settings:
        path = self._folder("config.json") / "config.json"
        if not path.is_file():
            raise ValueError("it has no config.json")
        if path.stat().st_size > LARGEST_CONFIG:
            raise ValueError(f"its config.json is over {LARGEST_CONFIG} bytes")
        try:
            values = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise ValueError(f"its config.json is not JSON: {error}") from None
        if not isinstance(values, dict):
            raise ValueError("its config.json must hold an object")
        return Settings(values)

    def tensors(self) -> dict[str, Tensor]:
        for pattern in ("model*.safetensors", "pytorch_model*.bin"):
            if files := sorted(self._folder(pattern).glob(pattern)):
                return {name: each for file in files for name, each in _read(file).items()}
        raise ValueError("it has neither model.safetensors nor pytorch_model.bin")

    def file(self, name: str) -> Path | None:
        path = self._folder(name) / name
        return path if path.exists() else None

    def _folder(self, pattern: str) -> Path:
        if self.is_local:
            return Path(self.name)
        if Path(self.name).exists():
            raise ValueError("it is a file: name the folder with its config.json")
        try:
            return Path(huggingface_hub.snapshot_download(self.name, allow_patterns=pattern))
        except (OSError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise OSError(
                f"{self.name} is not a folder, and the Hub did not give it: {cause}"
            ) from error


def _read(file: Path) -> dict[str, Tensor]:
    try:
        if file.suffix == ".safetensors":
            return safetensors.torch.load_file(file)
        tensors = torch.load(file, map_location="cpu", weights_only=True)
        return {name: each.detach() for name, each in tensors.items()}
    except Exception as error:  # Damaged files fail in many ways.
        raise ValueError(
            f"its {file.name} is damaged, or holds more than tensors ({type(error).__name__})"
        ) from error
