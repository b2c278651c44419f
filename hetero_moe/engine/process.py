"""The engine's own process, started by `client.py` with the number of its end of a socket pair."""

import os
import queue
import sys
import threading
from multiprocessing.connection import Connection
from typing import Any

from hetero_moe.engine.engine import Engine
from hetero_moe.engine.messages import Cancel, Failure, Request
from hetero_moe.errors import InputError, plain_message
from hetero_moe.logs import start_logging


def _receive(pipe: "Connection[Any, Any]", inbox: queue.SimpleQueue[Request | Cancel]) -> None:
    """A thread of its own, so that the server never blocks on a send, and its death ends us even in mid-load."""
    try:
        while True:
            inbox.put(pipe.recv())
    except (EOFError, OSError):
        os._exit(0)


def main(pipe: "Connection[Any, Any]") -> None:
    start_logging()
    config = pipe.recv()
    inbox: queue.SimpleQueue[Request | Cancel] = queue.SimpleQueue()
    threading.Thread(target=_receive, args=(pipe, inbox), daemon=True).start()
    try:
        engine = Engine(config)
    except (InputError, OSError, MemoryError) as error:
        return pipe.send(Failure(None, plain_message(error)))
    pipe.send(engine.limits)
    while True:
        while engine.is_idle or not inbox.empty():
            message = inbox.get()
            if isinstance(message, Cancel):
                engine.cancel(message.id)
            else:
                engine.add(message)  # the server has checked it against the limits
        if results := engine.step():
            pipe.send(results)


if __name__ == "__main__":
    try:
        main(Connection(int(sys.argv[1])))
    except (EOFError, ConnectionError):
        os._exit(0)  # the server has gone
