"""Bind the gateway's socket before any weights load, so that a port in use is reported early."""

import argparse
import contextlib
import errno
import socket
from pathlib import Path

from vllm.entrypoints.launchers.launcher import setup_server

from ...errors import DraftgateError

_PORT_ERRORS = (errno.EADDRINUSE, errno.EACCES)


def listen(args: argparse.Namespace) -> socket.socket:
    """`setup_server` also loads the tool and reasoning parser plug-ins."""
    try:
        if args.uds:
            _remove_if_stale(Path(args.uds))
        listener: socket.socket = setup_server(args, reuse_port=False)[1]
        listener.listen()  # vLLM only binds, and two servers that are starting can both do that.
    except OSError as error:
        where = args.uds or f"{args.host}:{args.port}"
        flag = "--uds" if args.uds else "--port" if error.errno in _PORT_ERRORS else "--host"
        raise DraftgateError(
            f"Cannot listen on {where}: {error.strerror or error}. Choose another {flag}."
        ) from error
    return listener


def _remove_if_stale(path: Path) -> None:
    """A gateway that was killed leaves its socket file behind."""
    with socket.socket(socket.AF_UNIX) as probe, contextlib.suppress(FileNotFoundError):
        probe.setblocking(False)
        if path.is_socket() and probe.connect_ex(str(path)) == errno.ECONNREFUSED:
            path.unlink()
