"""Text as editors and shells save it, and results that are written whole or not at all."""

import os
import re
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from treespec.core._literals import MAX_TEXT


def read_text(path: str, *, is_prose: bool = False) -> str:
    """A file's text, or standard input's for ``-``, with newlines as ``\\n``.

    Every letter of prose counts. Among numbers, a broken one in a title or a comment does no harm.
    """
    import chardet

    with nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as file:
        data = file.read(MAX_TEXT + 1)
    if len(data) > MAX_TEXT:
        raise ValueError(f"{path} is larger than the limit of {MAX_TEXT // 2**20} MiB")
    options: Any = {"encoding_era": chardet.EncodingEra.MODERN_WEB, "prefer_superset": True}
    encoding = chardet.detect(data, max_bytes=MAX_TEXT, **options)["encoding"] or "utf-8"
    try:
        text = data.decode(encoding, "strict" if is_prose else "replace").rstrip("\0\x1a")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is cut off, or not a text file: {error}") from None
    if "\0" in text:
        raise ValueError(f"{path} is not a text file")
    if is_prose and not text.isascii() and not encoding.lower().startswith("utf"):
        print(f"{path} is not UTF-8, so it was read as {encoding}", file=sys.stderr)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def text_or_file(argument: str) -> str:
    """What a file holds, if the argument names one, or else the argument itself."""
    if argument == "-" or os.path.exists(argument):
        return read_text(argument)
    if re.fullmatch(r"[^\[({,\n]*(/.*|\.[A-Za-z]\w*)|[^\W\d][^\[({:=\n]*", argument):
        raise ValueError(f"there is no file {argument}")
    return argument


def check_writable(paths: list[Path], inputs: list[str]) -> None:
    """For a command that would otherwise find out after its work."""
    taken = {Path(each).resolve() for each in inputs}
    for path in paths:
        if path.resolve() in taken:
            raise ValueError(f"cannot write {path}: this command has another use for that file")
        if path.exists() and not path.is_file():
            raise ValueError(f"cannot write {path}: it is not a regular file")
        try:
            tempfile.TemporaryFile(dir=path.parent).close()
        except OSError as error:
            raise ValueError(f"cannot write {path}: {error.strerror}") from None
        taken.add(path.resolve())


def write_files(contents: dict[Path, bytes]) -> None:
    """Replaces the files only once all of them are written."""
    check_writable(list(contents), [])
    partials = {path: path.with_name(f".{path.name}.{os.getpid()}") for path in contents}
    try:
        for path, data in contents.items():
            try:
                partials[path].write_bytes(data)
            except OSError as error:
                raise ValueError(f"cannot write {path}: {error.strerror}") from None
        for path, partial in partials.items():
            partial.replace(path)
    finally:
        for partial in partials.values():
            if partial.exists():
                partial.unlink()
