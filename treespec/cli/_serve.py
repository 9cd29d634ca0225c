"""Serve a model through draft trees, behind transformers' OpenAI-compatible server."""

import re
import socket
import sys
from argparse import ArgumentParser, Namespace

from treespec.cli._models import DRAFTER_HELP, MODEL_HELP, add_device_arguments, device_and_dtype


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help=MODEL_HELP)
    add(
        "--host",
        default="127.0.0.1",
        help="(default: %(default)s; anyone who reaches it is served)",
    )
    add("--port", type=int, default=8000, help="0 takes a free one (default: %(default)s)")
    add_device_arguments(parser)
    add("--drafter", help=DRAFTER_HELP)
    add(
        "--learn-across-requests",
        action="store_true",
        help="draft from earlier requests too; a request's timing then depends on their text",
    )
    add(
        "--allow-media-host",
        action="append",
        default=[],
        metavar="HOST[:PORT]",
        help="fetch a request's images, sounds and videos from this host; may be repeated "
        "(default: only data: URLs are taken)",
    )


def run(options: Namespace) -> int:
    for host in options.allow_media_host:
        found = re.fullmatch(r"(?:[\w.-]+|\[[\da-fA-F:.]+\])(?::(\d+))?", host, re.ASCII)
        if not found or int(found[1] or 0) >= 2**16:
            raise ValueError(f"--allow-media-host must be HOST or HOST:PORT, got {host!r}")
    with listen(options.host, options.port) as listener:
        try:
            from treespec.cli._server import TreeLoader, serve
        except ImportError as error:
            raise ImportError(
                "it needs transformers 5.27 or newer with its server: install treespec's extra "
                f'`serve`, with `pip install ".[serve]"` in its checkout ({error})'
            ) from error
        device, dtype = device_and_dtype(options)
        loader = TreeLoader(str(device), dtype, options.drafter, options.learn_across_requests)
        host, port = listener.getsockname()[:2]
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        print(f"Loading {options.model}, to serve it at http://{address}/v1", file=sys.stderr)
        serve(options.model, loader, listener, options.allow_media_host)
    return 0


def listen(host: str, port: int) -> socket.socket:
    """Comes first, so that a port in use shows before the model has loaded."""
    if not 0 <= port < 2**16:
        raise ValueError(f"--port must be in 0..65535, got {port}")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise ValueError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or tokens wait in a buffer
    return listener
