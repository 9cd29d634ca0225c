"""Reads a request's images, audio and videos into checked `data:` URLs.

transformers' media loaders open any path and follow any URL that they are given, so a client's own
string must never reach them.
"""

import re
from base64 import b64decode, b64encode
from collections.abc import Collection
from http.client import HTTPException
from time import monotonic
from typing import Any
from urllib.parse import urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener

# These limits apply to all the media of one request together.
MAX_MEDIA_BYTES = 2**25
MAX_FILES = 64
MAX_SECONDS = 30
# The magic bytes of each allowed format. Anything else is refused, because decoders also accept
# playlists and scripts, which can make them open other files.
FORMATS = {
    "image": {
        "png": rb"\x89PNG",
        "jpeg": rb"\xff\xd8\xff",
        "gif": rb"GIF8",
        "webp": rb"RIFF....WEBP",
        "bmp": rb"BM",
        "tiff": rb"II\*\0|MM\0\*",
        "avif": rb"....ftypavi",
    },
    "audio": {
        "wav": rb"RIFF....WAVE",
        "flac": rb"fLaC",
        "ogg": rb"OggS",
        "aiff": rb"FORM....AIF",
        "aac": rb"\xff[\xf0\xf1\xf8\xf9]",
        "mp3": rb"ID3|\xff[\xe0-\xff]",
        "mp4": rb"....ftyp",
        "webm": rb"\x1aE\xdf\xa3",
    },
    "video": {"mp4": rb"....ftyp", "webm": rb"\x1aE\xdf\xa3", "avi": rb"RIFF....AVI "},
}


def format_name(data: bytes, kind: str) -> str:
    for name, start in FORMATS[kind].items():
        if re.match(start, data, re.DOTALL):
            return name
    raise ValueError(f"must be in one of these formats: {', '.join(FORMATS[kind])}")


def decoded(url: str) -> bytes:
    """Returns the bytes of a `data:` URL, or of bare base64."""
    text = url.partition(",")[2] if url.startswith("data:") else url
    try:
        return b64decode(re.sub(r"\s", "", text), validate=True)
    except ValueError:
        raise ValueError("must be a data: URL in base64; paths are never read") from None


class MediaReader:
    """Reads the media of one request, and enforces the limits on their total.

    The message of each ValueError is worded to follow the name of the field.
    """

    def __init__(self, hosts: Collection[str]) -> None:
        self.hosts, self.deadline = hosts, monotonic() + MAX_SECONDS
        self.files = self.file_bytes = self.url_bytes = 0

    def read(self, source: str, kind: str) -> str:
        self.files += 1
        if self.files > MAX_FILES:
            raise ValueError(f"exceeds the limit of {MAX_FILES} media files per request")
        if re.match("https?://", source, re.IGNORECASE):
            data = self._fetch(source)
        else:
            data = self._counted(decoded(source))
        url = f"data:{kind}/{format_name(data, kind)};base64,{b64encode(data).decode()}"
        self.url_bytes += len(url)
        return url

    def _counted(self, data: bytes) -> bytes:
        self.file_bytes += len(data)
        if self.file_bytes > MAX_MEDIA_BYTES:
            raise ValueError(f"exceeds the limit of {MAX_MEDIA_BYTES} bytes of media per request")
        return data

    def _fetch(self, url: str) -> bytes:
        if not _is_allowed(url, self.hosts):
            raise ValueError("must be a data: URL, or on a host that --allow-media-host names")
        opener, data = build_opener(_SameHostRedirects(self.hosts)), bytearray()
        try:
            with opener.open(Request(url, headers={"User-Agent": "treespec"}), timeout=10) as file:
                while chunk := file.read1(2**16):
                    data += self._counted(chunk)
                    if monotonic() > self.deadline:
                        raise TimeoutError(f"it took over {MAX_SECONDS} seconds")
        except (OSError, HTTPException) as error:
            raise ValueError(f"could not be fetched: {error}") from None
        return bytes(data)


def _is_allowed(url: str, hosts: Collection[str]) -> bool:
    """Whether the URL is on one of `hosts`, each of which is HOST or HOST:PORT."""
    parts = urlsplit(url)
    # URL parsers disagree on which part is the host if a URL has a user name, so refuse those.
    if parts.scheme not in ("http", "https") or "@" in parts.netloc:
        return False
    port = parts.port or (443 if parts.scheme == "https" else 80)
    allowed = (urlsplit(f"//{host}") for host in hosts)
    return any(each.hostname == parts.hostname and each.port in (None, port) for each in allowed)


class _SameHostRedirects(HTTPRedirectHandler):
    def __init__(self, hosts: Collection[str]) -> None:
        self.hosts = hosts

    def redirect_request(
        self, req: Request, fp: Any, code: int, msg: str, headers: Any, newurl: str
    ) -> Request | None:
        fp.close()  # Otherwise urllib would read the redirect's body, however long it is.
        stays = urlsplit(newurl).hostname == urlsplit(req.full_url).hostname
        if not (stays and _is_allowed(newurl, self.hosts)):
            raise ValueError("redirects to another host, which is not followed")
        return super().redirect_request(req, fp, code, msg, headers, newurl)
