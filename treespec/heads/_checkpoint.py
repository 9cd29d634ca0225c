"""A checkpoint's files, in a folder or on the Hub. None of its code is ever run."""

import json
import re
import warnings
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache
from torch import Tensor

MAX_JSON_BYTES = 2**20
MASK_FILE = "mask_embedding.pt"
HUB_NAME = re.compile(r"(\w[\w.-]*/[\w.-]+)(?:/([^@]+))?(?:@(.+))?")


class Checkpoint:
    """A checkpoint whose files are fetched on demand, all from the same commit.

    Messages here call the checkpoint "it", because `errors_prefixed_with` puts its name first.
    """

    def __init__(
        self,
        name: str,
        revision: str | None = None,
        subfolder: str | None = None,
        cache_dir: str | None = None,
    ) -> None:
        """`name` is a folder, or ``owner/name[/subfolder][@revision]``."""
        path, self.name = Path(name).expanduser(), name
        if path.is_file():
            raise ValueError("it is a file: name the folder that holds its config.json")
        self.is_local, inner = path.is_dir(), ""
        self.location = str(path.absolute()) if self.is_local else name
        if not self.is_local and (parts := HUB_NAME.fullmatch(name)):
            self.location, inner, named = parts.groups("")
            if named and revision not in (None, named):
                raise ValueError(f"its name has the revision {named}, but revision={revision!r}")
            revision = named or revision
        self.revision, self.cache_dir = revision, cache_dir
        self.subfolder = "/".join(each.strip("/") for each in (inner, subfolder) if each)
        self._is_pinned = False  # Finding the first file pins `revision` to that file's commit.
        # The error from the first failure to reach the Hub. After it, only the local cache is used.
        self._unreachable: BaseException | None = None

    def file(self, name: str) -> Path | None:
        """Returns the file's local path, downloading it if need be, or None if it is missing."""
        if self.is_local:
            path = Path(self.location, self.subfolder, name)
            return path if path.exists() else None
        if self._is_pinned and self._is_known_to_lack(name):
            return None
        try:
            path = Path(
                hf_hub_download(
                    self.location,
                    name,
                    subfolder=self.subfolder,
                    revision=self.revision,
                    cache_dir=self.cache_dir,
                    local_files_only=self._unreachable is not None,
                )
            )
        except errors.LocalEntryNotFoundError as error:
            self._unreachable = self._unreachable or error.__cause__ or error
            return None
        except errors.EntryNotFoundError:
            return None
        except (errors.HfHubHTTPError, errors.HFValidationError) as error:
            raise self._hub_error(error) from error
        self.revision = path.parts[-1 - len(Path(self.subfolder, name).parts)]
        self._is_pinned = True
        return path

    def _is_known_to_lack(self, name: str) -> bool:
        """Whether the local cache has recorded that this revision has no such file."""
        inner = f"{self.subfolder}/{name}".lstrip("/")
        return not isinstance(
            try_to_load_from_cache(self.location, inner, self.cache_dir, self.revision), str | None
        )

    def config(self) -> dict[str, Any]:
        if (path := self.file("config.json")) is None:
            raise self._missing_file_error("no config.json")
        return _read_json(path, MAX_JSON_BYTES)

    def tensors(self) -> dict[str, Tensor]:
        """Reads a single file of weights, or else an index's shards, as transformers does.

        In a local folder, shards need no index.
        """
        for stem, suffix in ("model", ".safetensors"), ("pytorch_model", ".bin"):
            if single := self.file(stem + suffix):
                return _read_tensors(single)
            if index := self.file(f"{stem}{suffix}.index.json"):
                return self._read_shards(index)
            if self.is_local and (
                shards := sorted(Path(self.location, self.subfolder).glob(f"{stem}*{suffix}"))
            ):
                return _read_unindexed(shards)
        raise self._missing_file_error("neither model.safetensors nor pytorch_model.bin")

    def mask_embedding(self, token: int | None) -> dict[str, Tensor]:
        """Returns the mask token's trained embedding by its tensor name, or {} if there is no file.

        `token` is the mask token that the config names. The file must agree with it.
        """
        if (path := self.file(MASK_FILE)) is None:
            has_lost_hub = self._unreachable is not None and not constants.HF_HUB_OFFLINE
            if has_lost_hub and token is not None and not self._is_known_to_lack(MASK_FILE):
                message = (
                    f"the Hub cannot be reached, so {self.name} is loaded without a {MASK_FILE}. "
                    "If it has one on the Hub, it may draft badly"
                )
                warnings.warn(message, RuntimeWarning, stacklevel=2)
            return {}
        saved = _read(path)
        vector, saved_token = saved.pop("embedding", None), saved.pop("mask_token_id", token)
        if saved.get("per_position") is False:
            del saved["per_position"]
        if saved or not isinstance(vector, Tensor):
            found = f", not {', '.join(map(str, saved)):.80}" * bool(saved)
            raise ValueError(f"its {MASK_FILE} must hold one embedding and its token{found}")
        if (saved_token.tolist() if isinstance(saved_token, Tensor) else saved_token) != token:
            raise ValueError(f"its {MASK_FILE} is for the token {saved_token}, not {token}")
        return {"mask_embedding": vector.squeeze()}

    def _read_shards(self, index: Path) -> dict[str, Tensor]:
        weight_map, tensors = read_weight_map(index), dict[str, Tensor]()
        for shard in sorted(set(weight_map.values())):
            if (path := self.file(shard)) is None:
                raise self._missing_file_error(f"no {shard}, which its index names")
            tensors |= {k: v for k, v in _read_tensors(path).items() if weight_map.get(k) == shard}
        if missing := weight_map.keys() - tensors.keys():
            raise ValueError(
                f"its {weight_map[min(missing)]} lacks {min(missing)}, which its index names"
            )
        return tensors

    def _missing_file_error(self, what: str) -> Exception:
        if self._unreachable is not None:
            return self._hub_error(f"the local cache has {what}. {self._unreachable}")
        return ValueError(f"it has {what}" + f" in {self.subfolder}" * bool(self.subfolder))

    def _hub_error(self, reason: object) -> OSError:
        words = " ".join(str(reason).split())
        return OSError(f"{self.name} is not a folder, and the Hub could not supply it: {words}")


def read_weight_map(index: Path, max_bytes: int = MAX_JSON_BYTES) -> dict[str, str]:
    """Returns the name of the file that holds each tensor."""
    weight_map = _read_json(index, max_bytes).get("weight_map")
    if not isinstance(weight_map, dict) or not all(
        isinstance(each, str) and each == Path(each).name for each in weight_map.values()
    ):
        raise ValueError(f"its {index.name} needs a weight_map that names files beside it")
    return weight_map


def _read_json(path: Path, max_bytes: int) -> dict[str, Any]:
    if not path.is_file() or path.stat().st_size > max_bytes:
        raise ValueError(f"its {path.name} is over {max_bytes} bytes, or is not a regular file")
    try:
        values = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"its {path.name} is not JSON: {error}") from None
    if not isinstance(values, dict):
        raise ValueError(f"its {path.name} must hold an object")
    return values


def _read(path: Path) -> dict[str, Any]:
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        return {**torch.load(path, map_location="cpu", weights_only=True)}
    except Exception as error:  # Damaged files fail in many ways.
        raise ValueError(
            f"its {path.name} is damaged, or holds more than tensors ({type(error).__name__})"
        ) from error


def _read_tensors(path: Path) -> dict[str, Tensor]:
    tensors = _read(path)
    if not all(isinstance(k, str) and isinstance(v, Tensor) for k, v in tensors.items()):
        raise ValueError(f"its {path.name} holds more than tensors")
    return {name: each.detach() for name, each in tensors.items()}


def _read_unindexed(shards: list[Path]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for shard in map(_read_tensors, shards):
        if twice := shard.keys() & tensors.keys():
            raise ValueError(f"two of its files hold {min(twice)}, and no index says which to use")
        tensors |= shard
    return tensors
