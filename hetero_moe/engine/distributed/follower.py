"""The process of a rank other than 0: it loads its share and runs the steps that it is sent."""

import logging
import os
import pickle
import signal
import sys
import threading
from typing import NoReturn

from hetero_moe.engine.messages import EngineConfig
from hetero_moe.engine.worker import describe_failure, start_worker
from hetero_moe.errors import printable
from hetero_moe.logs import start_logging

log = logging.getLogger("hetero_moe.engine")


def follow(config: EngineConfig, port: int | None = None) -> NoReturn:
    def fail(message: str) -> NoReturn:
        log.error("rank %d ends: %s", config.parallel.rank, printable(message))
        os._exit(1)  # an orderly exit would wait for a device or a thread that may be stuck

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)  # rank 0 needs us to drain, and then ends us
    logging.getLogger("hetero_moe").setLevel(logging.ERROR)  # rank 0 logs the start-up report
    try:
        on_fault = (lambda _: None) if port else fail  # rank 0 ends the ranks that it has started
        start_worker(config, on_fault=on_fault, port=port).runner.follow()
    except Exception as error:
        fail(describe_failure(error))
    os._exit(0)


def _end_with_parent() -> None:
    os.read(0, 1)
    os._exit(0)


if __name__ == "__main__":
    start_logging()
    arguments = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    follow(*arguments)
