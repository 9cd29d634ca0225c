"""A lookup table's file: safetensors, with its format, tokenizer and checksum as metadata.

The core needs NumPy alone, so this module reads and writes that format itself. A file is a header's
length in 8 bytes, the header in JSON, and then the arrays' bytes, all little-endian.
"""

import hashlib
import json
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from treespec.core._files import write_whole
from treespec.drafters._table import SLOT

FORMAT, VERSION = "treespec lookup table", "1"
TABLE_FILE = "lookup.safetensors"  # its name in a drafter's folder
FIELDS = "key", "tokens", "amounts", "size", "visits", "generated"
DTYPES = {"U8": "u1", "U16": "<u2", "U32": "<u4", "U64": "<u8", "F32": "<f4"}
MAX_HEADER_BYTES = 100_000_000  # as in the safetensors package


class Stored(NamedTuple):
    slots: np.ndarray
    weights: np.ndarray
    tokenizer: str  # its fingerprint, or "" if that is not known


def check_tokenizer(tokenizer: Any) -> None:
    if not _is_from_transformers(tokenizer):
        raise TypeError(
            f"tokenizer must be a transformers tokenizer, got {type(tokenizer).__name__}"
        )


def _is_from_transformers(tokenizer: Any) -> bool:
    return hasattr(tokenizer, "get_vocab") and hasattr(tokenizer, "vocab_size")


def tokenizer_fingerprint(tokenizer: Any) -> str:
    """A hash of the vocabulary without added tokens, so adding a pad token does not change it.

    A transformers tokenizer and the `tokenizers.Tokenizer` inside it have the same fingerprint.
    """
    if _is_from_transformers(tokenizer):
        size = tokenizer.vocab_size
    elif hasattr(tokenizer, "get_vocab") and hasattr(tokenizer, "get_vocab_size"):
        size = tokenizer.get_vocab_size(with_added_tokens=False)
    else:
        raise TypeError(
            "tokenizer must be a transformers tokenizer or a tokenizers.Tokenizer, "
            f"got {type(tokenizer).__name__}"
        )
    pairs = sorted((token, text) for text, token in tokenizer.get_vocab().items())
    return hashlib.sha256(json.dumps(pairs[:size]).encode()).hexdigest()


def write(path: str | os.PathLike[str], stored: Stored) -> None:
    arrays = {name: stored.slots[name] for name in FIELDS} | {"weights": stored.weights}
    metadata = {"format": FORMAT, "version": VERSION, "tokenizer": stored.tokenizer}
    header: dict[str, Any] = {"__metadata__": metadata | {"crc32": _checksum(arrays)}}
    codes = {np.dtype(dtype): code for code, dtype in DTYPES.items()}
    chunks, end = [], 0
    # With the widest elements first, every array is aligned.
    for name, array in sorted(arrays.items(), key=lambda item: -item[1].itemsize):
        offsets = end, (end := end + array.nbytes)
        header[name] = {"dtype": codes[array.dtype], "shape": array.shape, "data_offsets": offsets}
        chunks.append(array.tobytes())
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    write_whole(path, b"".join([len(text).to_bytes(8, "little"), text, *chunks]))


def read(path: str | os.PathLike[str], weight_count: int) -> Stored:
    if not os.path.isfile(path):
        raise FileNotFoundError(f"there is no file {path}")
    with open(path, "rb") as file:
        with _naming_damage(path):
            header = _read_header(file)
            metadata = dict(header.get("__metadata__") or {})
        if metadata.get("format") != FORMAT:
            raise ValueError(f"{path} is not a lookup table")
        if metadata.get("version") != VERSION:
            found = f"{metadata.get('version')!r:.20}"
            raise ValueError(f"{path} has the unsupported format version {found}: upgrade treespec")
        data = memoryview(file.read())
    with _naming_damage(path):
        arrays = {name: _read_array(header[name], data) for name in (*FIELDS, "weights")}
        if sum(array.nbytes for array in arrays.values()) != len(data):
            raise ValueError("its size does not match its header")
    slots, weights = np.zeros(arrays["key"].size, SLOT), arrays["weights"]
    if not (
        metadata.get("crc32") == _checksum(arrays)
        and all(
            (arrays[n].shape, arrays[n].dtype) == (slots[n].shape, slots[n].dtype) for n in FIELDS
        )
        and weights.shape == (weight_count,)
        and weights.dtype == np.float32
    ):
        raise ValueError(f"{path} is damaged: its contents do not match its checksum or its format")
    for name in FIELDS:
        slots[name] = arrays[name]
    return Stored(slots, weights.copy(), str(metadata.get("tokenizer", "")))


@contextmanager
def _naming_damage(path: str | os.PathLike[str]) -> Iterator[None]:
    """A header may hold any JSON, so whatever goes wrong in following it means damage."""
    try:
        yield
    except (
        AttributeError,
        KeyError,
        OverflowError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        cause = f"{error!r:.200}"
        raise ValueError(f"{path} is damaged, or is not a lookup table: {cause}") from None


def _read_header(file: BinaryIO) -> Any:
    length = int.from_bytes(file.read(8), "little")
    if length > MAX_HEADER_BYTES:
        raise ValueError("its header is too large")
    return json.loads(file.read(length))


def _read_array(entry: Any, data: memoryview) -> np.ndarray:
    start, end = entry["data_offsets"]
    return np.frombuffer(data[start:end], DTYPES[entry["dtype"]]).reshape(entry["shape"])


def _checksum(arrays: dict[str, np.ndarray]) -> str:
    return " ".join(str(zlib.crc32(arrays[name].tobytes())) for name in sorted(arrays))
