"""The ranks' life together: starting them, giving orders, and ending them all when one fails."""

import logging
import os
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from hetero_moe.devices.group import Group, host_store, store_at
from hetero_moe.devices.interface import Device
from hetero_moe.engine.distributed.watchdog import Watch
from hetero_moe.engine.messages import EngineConfig
from hetero_moe.errors import DeviceError

log = logging.getLogger(__name__)

_VERDICT_S = 2  # for the watch to say why a collective has failed
_UNSTICK_S = 5  # for a step to fail by itself, once its peers have been killed


def _start(config: EngineConfig, rank: int, port: int) -> "subprocess.Popen[bytes]":
    """It ends when its standard input does, and so with us."""
    own = replace(config, device=replace(config.device, parallel=replace(config.device.parallel, rank=rank)))
    command = [sys.executable, "-P", "-m", "hetero_moe.engine.distributed.follower"]
    env = {**os.environ, "OPENBLAS_NUM_THREADS": "1", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    process = subprocess.Popen(command, stdin=subprocess.PIPE, env=env)
    assert process.stdin
    pickle.dump((own, port), process.stdin)
    process.stdin.flush()
    return process


class Ranks:
    """`port` is rank 0's rendezvous, for a rank that it has started. With `on_fault`, a fault is fatal at any time;
    without, it is raised by the next order."""

    def __init__(self, config: EngineConfig, port: int | None, on_fault: Callable[[str], None] | None) -> None:
        """Before the device is opened, which may narrow the CPUs that the others would inherit."""
        self._options, self._on_fault = config.device, on_fault
        self._store = store_at(port) if port else None
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._fault: tuple[str, float] | None = None
        self._watch: Watch | None = None
        self._is_waiting = False
        if not port and not config.device.parallel.launched:
            self._store = store = host_store()
            self._processes |= {
                rank: _start(config, rank, store.port) for rank in range(1, config.device.parallel.size)
            }

    def join(self, device: Device[Any]) -> None:
        parallel, context = self._options.parallel, device.experts.context
        if self._store:
            self._store.set(f"opened/{parallel.rank}", "")
            while not self._store.check([f"opened/{rank}" for rank in self._processes]):
                if death := self._death():
                    raise DeviceError(death)
                time.sleep(0.05)
        self.group = device.group = Group(parallel, device.backend, self._store)
        self._watch = Watch(
            self.group.store, parallel.rank, parallel.size, self._options.patience_s, lambda: context.tasks
        )
        self.group.exchange(None)
        self._watch.start(self._death, self._notice)

    @property
    def pulse(self) -> int:
        return self._watch.pulse if self._watch else 0

    @contextmanager
    def together(self) -> Iterator[None]:
        """Around anything that waits for the others. A failure there is usually another rank's, so it is named so."""
        assert self._watch
        if self._fault:
            raise DeviceError(self._fault[0])
        was_waiting, self._is_waiting = self._is_waiting, True
        try:
            yield
        except RuntimeError as error:
            deadline = time.monotonic() + _VERDICT_S
            while not (fault := self._fault[0] if self._fault else self._watch.posted_error()):
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.05)
            raise DeviceError(fault) from error
        finally:
            self._is_waiting = was_waiting

    @contextmanager
    def step(self) -> Iterator[None]:
        """The same, for work that must get on."""
        assert self._watch
        with self.together(), self._watch.busy():
            yield

    def confess(self, error: str) -> None:
        if self._watch and not self._watch.posted_error():
            self._watch.post_error(error)

    def close(self) -> None:
        self._fault = self._fault or ("the ranks have been stopped", 0)
        if self._watch:
            self._watch.stop()
        self._kill_others()
        if self._watch:
            self.group.close()

    def _kill_others(self) -> None:
        for process in self._processes.values():
            process.kill()
        for process in self._processes.values():
            process.wait()

    def _death(self) -> str | None:
        for rank, process in self._processes.items():
            if (status := process.poll()) is not None:
                return f"rank {rank} " + (f"ended with status {status}" if status >= 0 else _killed_by(-status))
        return None

    def _notice(self, fault: str) -> None:
        if not (self._on_fault or self._is_waiting or self._processes):
            return  # a launched script may end earlier on another rank
        self._fault = self._fault or (fault, time.monotonic())
        self._kill_others()
        if self._on_fault:
            self._on_fault(fault)
        if self._is_waiting and time.monotonic() > self._fault[1] + _UNSTICK_S:
            log.error("%s; ending this process, which is stuck waiting for it", self._fault[0])
            os._exit(1)


def _killed_by(number: int) -> str:
    return f"was killed by signal {number}" + "; the host may have run out of memory" * (number == signal.SIGKILL)
