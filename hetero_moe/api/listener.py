"""The server's socket. Apart from `server.py`, whose imports take seconds, so that a busy port is refused at once."""

import socket

from hetero_moe.errors import InputError


def bind(host: str, port: int) -> socket.socket:
    """Connections are refused until the server is ready and listens."""
    try:
        family, type, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, type, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot listen on {host}:{port}: {getattr(error, 'strerror', error)}") from None
    return listener
