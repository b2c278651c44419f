"""The server's handle on the engine's process."""

import asyncio
import itertools
import math
import multiprocessing
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from hetero_moe.engine.messages import (
    Cancel,
    EngineConfig,
    Failure,
    Limits,
    Loading,
    Logprobs,
    Output,
    PromptImage,
    Request,
    Sampling,
    Scores,
    Vocabulary,
)
from hetero_moe.errors import InputError
from hetero_moe.host import process_group
from hetero_moe.progress import Progress
from hetero_moe.serving.monitor import Report

_EXIT_TIMEOUT_S = 5
_RANKS_EXIT_TIMEOUT_S = 60
# A stuck engine is ended after so many more --watchdog-timeouts. Compiling a card's kernel can outlast the first.
_STUCK_TIMEOUTS = 4
_IDLE_CORE_SHARE = 0.005  # reading from even a slow network disk takes more of a core than this
_CLOSED = object()
# NumPy would start a second pool of threads, and torch's would spin on the kernels' cores within a vision encoder.
_ONE_POOL = {"OPENBLAS_NUM_THREADS": "1", "OMP_WAIT_POLICY": "PASSIVE"}


class EngineError(Exception):
    """The engine failed a request, or has died."""

    def __init__(self, message: str, status: int = 500) -> None:
        super().__init__(message)
        self.status = status


class Batch:
    """Requests that were submitted together, and their results as they come."""

    def __init__(self, cancel: Callable[[int], None]) -> None:
        self._cancel = cancel
        self.ids: list[int] = []  # consecutive
        self.results: asyncio.Queue[Output | Failure] = asyncio.Queue()
        self.scores: dict[int, list[Logprobs]] = defaultdict(list)  # they come ahead of their output

    async def next(self) -> tuple[int, Output]:
        """A request's place in the batch, and its next output."""
        result = await self.results.get()
        if isinstance(result, Failure):
            raise EngineError(result.message, result.status)
        if result.id in self.scores:
            result = replace(result, prompt_logprobs=self.scores.pop(result.id))
        return result.id - self.ids[0], result

    def cancel(self, index: int) -> None:
        """Outputs that are on their way may still arrive."""
        self._cancel(self.ids[index])


class EngineProcess:
    """Starts the process and returns at once, so that the caller can load the tokenizer meanwhile."""

    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        self.pipe, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = subprocess.Popen(
                # -P: a hetero_moe folder in the working directory is not the installed one, and has no kernels.
                [sys.executable, "-P", "-m", "hetero_moe.serving.engine_process", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C goes to the server, which then ends the engine
                env={**os.environ, **_ONE_POOL},
            )
        self.death: str | None = None  # why it can do no more
        # Sent from a thread: a frozen engine would fill the pipe, and so freeze /health too.
        self._outbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        threading.Thread(target=self._send_all, daemon=True).start()
        self.send(config)

    def send(self, message: object) -> None:
        self._outbox.put(message)

    def receive(self) -> Any:
        """The next message, or a `Failure` if the process has ended."""
        try:
            return self.pipe.recv()
        except (EOFError, OSError):
            if (status := self._process.wait()) == -signal.SIGKILL:
                return Failure(None, "the engine's process was killed (SIGKILL); the host may have run out of memory")
            return Failure(None, f"the engine's process ended with status {status}")

    def receive_while_loading(self) -> Any:
        """Raises if the load has failed or is stuck."""
        if not self.config.parallel.launched:  # such a rank may be waiting for another host, whose work we cannot see
            self._wait_for_message()
        if isinstance(message := self.receive(), Failure):
            raise InputError(message.message)
        return message

    def _wait_for_message(self) -> None:
        """Checksums and compiling can be silent for an hour, so a load is stuck only if it uses no CPU either."""
        period_s = self.config.options.stall_timeout_s
        used_s = -math.inf  # the first period only takes a reading, so a short wait never scans /proc
        idle_periods = 0
        while not self.pipe.poll(period_s):
            used_before_s = used_s
            used_s = process_group.cpu_seconds(self._process.pid)
            # The total falls if a process leaves the group, which is a sign of work too.
            is_idle = abs(used_s - used_before_s) < _IDLE_CORE_SHARE * period_s
            idle_periods = idle_periods + 1 if is_idle else 0
            if idle_periods == _STUCK_TIMEOUTS:
                raise InputError(f"the engine is stuck: its load has done no work for {idle_periods * period_s:.0f} s")

    def wait_until_loaded(self, progress: Progress) -> Limits:
        while isinstance(message := self.receive_while_loading(), Loading):
            progress(message.done, message.total)
        assert isinstance(message, Limits)
        return message

    def close(self) -> None:
        """Returns once its memory is free."""
        if self.config.parallel.launched and not self.death:  # so that the launcher's other ranks end with status 0
            self.send(None)
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_EXIT_TIMEOUT_S)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)  # with the ranks that it has started
        self._process.wait()
        self._wait_for_ranks()
        self.send(_CLOSED)

    def _wait_for_ranks(self) -> None:
        """The next engine plans with the memory that is free, so theirs must have been given back."""
        deadline = time.monotonic() + _RANKS_EXIT_TIMEOUT_S
        has_ranks = self.config.parallel.size > 1
        while has_ranks and process_group.is_running(self._process.pid) and time.monotonic() < deadline:
            time.sleep(0.05)

    def _send_all(self) -> None:
        """The pipe closes with its last reference, and this thread holds one."""
        with suppress(OSError):  # a dead engine is reported from the receiving side
            while (message := self._outbox.get()) is not _CLOSED:
                self.pipe.send(message)


class EngineClient:
    """Requests to an engine that has loaded, and its health."""

    def __init__(self, process: EngineProcess, vocabulary: Vocabulary) -> None:
        self._process = process
        process.send(vocabulary)
        self.report: Report = process.receive_while_loading()  # the latest
        self._ids = itertools.count()
        self._batches: dict[int, Batch] = {}  # by request
        self._stall_timeout_s = process.config.options.stall_timeout_s
        self._silent_s = 0  # since the last message
        self._stuck_s = 0
        self._last_progress = time.monotonic()

    @property
    def requests(self) -> int:
        return len(self._batches)

    @property
    def death(self) -> str | None:
        return self._process.death

    @property
    def fault(self) -> str | None:
        """Why the engine cannot be counted on now."""
        stalled_s = time.monotonic() - self._last_progress
        if not self.death and stalled_s > self._stall_timeout_s:
            return f"the engine is stuck: it has made no progress for {stalled_s:.0f} s"
        return self.death

    def listen(self, on_death: Callable[[], None]) -> None:
        """Call it inside the event loop, before the first request."""
        loop = asyncio.get_running_loop()
        self._on_death = on_death
        self._last_progress = time.monotonic()
        loop.add_reader(self._process.pipe.fileno(), self._receive)
        self._next_watch = loop.call_later(1, self._watch)

    def stop_listening(self) -> None:
        asyncio.get_running_loop().remove_reader(self._process.pipe.fileno())
        self._next_watch.cancel()

    def _end(self, death: str) -> None:
        self.stop_listening()
        self._process.death = death
        self.fail_all(death)
        self._on_death()

    def _watch(self) -> None:
        """It counts its own calls and not the clock's seconds, so that a pause of this process ends no engine."""
        self._silent_s += 1
        self._stuck_s = self._stuck_s + 1 if self.fault else 0
        if self._process.config.parallel.size > 1 and self._silent_s > self._stall_timeout_s:
            self._end(f"rank 0 has been silent for {self._stall_timeout_s:.0f} s")  # it watches the other ranks
        elif self._stuck_s > _STUCK_TIMEOUTS * self._stall_timeout_s and (fault := self.fault):
            self._end(fault)
        else:
            self._next_watch = asyncio.get_running_loop().call_later(1, self._watch)

    def _receive(self) -> None:
        self._silent_s = 0
        if isinstance(message := self._process.receive(), Failure):
            self._end(message.message)
        else:
            self._deliver(message)

    def _deliver(self, message: Report | Scores | list[Output | Failure]) -> None:
        if isinstance(message, Report):
            is_idle = not self._batches and not message.running
            if is_idle or message.progress != self.report.progress:
                self._last_progress = time.monotonic()
            self.report = message
        elif isinstance(message, Scores):
            if batch := self._batches.get(message.id):
                batch.scores[message.id] += message.scores
        else:
            for result in message:
                if result.id in self._batches:
                    self._batches[result.id].results.put_nowait(result)

    @contextmanager
    def submit(
        self, requests: Iterable[tuple[list[int], Sampling, Sequence[PromptImage]]], is_streamed: bool
    ) -> Iterator[Batch]:
        """The requests must be within the limits. Leaving the block cancels those that have not ended."""
        if self.death:
            raise EngineError(self.death)
        batch = Batch(self._cancel)
        try:
            message = []
            for prompt, sampling, images in requests:
                batch.ids.append(id := next(self._ids))
                self._batches[id] = batch
                message.append(Request(id, prompt, sampling, is_streamed, images))
            self._process.send(message)  # pickled together, the choices share one copy of each image's file
            yield batch
        finally:
            for id in batch.ids:
                self._cancel(id)

    def fail_all(self, message: str, status: int = 500) -> None:
        for id, batch in self._batches.items():
            batch.results.put_nowait(Failure(id, message, status))

    def _cancel(self, id: int) -> None:
        if self._batches.pop(id, None):
            self._process.send(Cancel(id))
