"""The server's handle on the engine's process."""

import asyncio
import itertools
import multiprocessing
import os
import subprocess
import sys
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress

from hetero_moe.engine.messages import Cancel, EngineConfig, Failure, Limits, Output, Request, Sampling
from hetero_moe.errors import InputError


class EngineError(Exception):
    """The engine failed a request, or has died."""


class EngineClient:
    """Starts the process and returns at once, so that the caller can load the tokenizer meanwhile."""

    def __init__(self, config: EngineConfig) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = subprocess.Popen(
                # -P: a hetero_moe folder in the working directory is not the installed one, and has no kernels.
                [sys.executable, "-P", "-m", "hetero_moe.engine.process", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C goes to the server, which then ends the engine
                env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},  # NumPy would start a second pool
            )
        self._pipe.send(config)
        self._ids = itertools.count()
        self._queues: dict[int, asyncio.Queue[Output | Failure]] = {}
        self.death: str | None = None

    def wait_until_ready(self) -> Limits:
        try:
            message: Limits | Failure = self._pipe.recv()
        except (EOFError, OSError):
            raise EngineError(self._cause_of_death()) from None
        if isinstance(message, Failure):
            raise InputError(message.message)
        return message

    def listen(self, on_death: Callable[[], None]) -> None:
        """Call it inside the event loop, before the first request."""
        loop = asyncio.get_running_loop()

        def receive() -> None:
            try:
                results = self._pipe.recv()
            except (EOFError, OSError):
                results = Failure(None, self._cause_of_death())
            if isinstance(results, Failure):
                loop.remove_reader(self._pipe.fileno())
                self.death = results.message
                results = [Failure(id, self.death) for id in self._queues]
                on_death()
            for result in results:
                if queue := self._queues.get(result.id):
                    queue.put_nowait(result)

        loop.add_reader(self._pipe.fileno(), receive)

    async def generate(self, prompt: list[int], sampling: Sampling) -> AsyncGenerator[Output]:
        """The request must be within the limits. Closing the generator cancels it."""
        if self.death:
            raise EngineError(self.death)
        id = next(self._ids)
        queue = self._queues[id] = asyncio.Queue()
        self._send(Request(id, prompt, sampling))
        try:
            while True:
                result = await queue.get()
                if isinstance(result, Failure):
                    raise EngineError(result.message)
                yield result
                if result.finish:
                    return
        finally:
            del self._queues[id]
            self._send(Cancel(id))

    def close(self) -> None:
        self._process.kill()  # it has nothing to save
        self._process.wait()
        self._pipe.close()

    def _send(self, message: Request | Cancel) -> None:
        with suppress(OSError):  # a dead engine is reported from the receiving side
            self._pipe.send(message)

    def _cause_of_death(self) -> str:
        status = self._process.wait()
        if status == -9:
            return "the engine's process was killed (SIGKILL); the host may have run out of memory"
        return f"the engine's process ended with status {status}"
