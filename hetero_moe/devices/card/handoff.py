"""Work for the CPU inside the card's stream: copy to pinned memory, submit, and later wait and copy back.

A job is a graph of the CPU device, so anything that device can do can be handed off. Both calls are native callbacks,
which are captured like any op: a replay runs no Python and never takes the GIL.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hetero_moe import _kernels
from hetero_moe.devices.card.runtime import empty, pinned, runtime
from hetero_moe.devices.cpu.device import CpuDevice
from hetero_moe.devices.cpu.recorder import Buffer
from hetero_moe.errors import DeviceError
from hetero_moe.host.threads import near_card


def pinned_near_card(size: int) -> Tensor:
    with near_card(runtime().card):
        return pinned(size, torch.uint8)


def _as_tensor(buffer: Buffer) -> Tensor:
    """A view of the pinned tensor itself: torch_npu would not know another alias to be pinned, and would sync."""
    array: Any = buffer.array
    memory: Tensor = array.base.base
    start = array.ctypes.data - memory.data_ptr()
    return memory[start : start + array.nbytes].view(torch.int32 if array.dtype == np.int32 else torch.float32)


class Handoff:
    def __init__(self, context: _kernels.Context, dtype: torch.dtype, timeout_seconds: float) -> None:
        self.cpu = CpuDevice(context, allocate=lambda size: pinned_near_card(size).numpy())
        self.native, self._dtype = _kernels.Handoff(context, timeout_seconds), dtype
        self._jobs: list[_kernels.HandoffJob] = []
        self._expected = 0

    def submit(self, work: Callable[..., Buffer], *operands: Tensor) -> Callable[[], Tensor]:
        """`work` records one op of the CPU device. (With more, their temporaries might be given to the next job's
        inputs, which the stream fills while this one still runs.)"""
        in_use = [self._download(operand) for operand in operands]
        (graph,), output = self.cpu.recorder.record(lambda: work(*in_use))
        assert isinstance(graph, _kernels.Graph)
        in_use.append(output)
        self._jobs.append(_kernels.HandoffJob(self.native, graph))
        runtime().call_in_stream(*self._jobs[-1].submit_call)

        def wait() -> Tensor:
            runtime().call_in_stream(*self.native.wait_call)
            result = empty(*in_use[-1].array.shape, dtype=torch.float32)
            result.copy_(_as_tensor(in_use[-1]).view(result.shape), non_blocking=True)
            in_use.clear()  # whatever reuses their memory is later in the stream
            return result.to(self._dtype)

        return wait

    def _download(self, operand: Tensor) -> Buffer:
        """Queues a copy to pinned memory, as float32 or int32."""
        is_float = operand.is_floating_point()
        buffer = self.cpu.recorder.empty(1, operand.numel(), np.float32 if is_float else np.int32)
        buffer.array = buffer.array.reshape(operand.shape)
        _as_tensor(buffer).view(operand.shape).copy_(operand.float() if is_float else operand, non_blocking=True)
        return buffer

    def wrap(self, work: Callable[[Buffer], Buffer]) -> Callable[[Tensor], Tensor]:
        return lambda x: self.submit(work, x)()

    def take_jobs(self) -> list[_kernels.HandoffJob]:
        """Returns the jobs submitted since the last call. The stream has their addresses, so keep them for as long as
        it may run them."""
        jobs, self._jobs = self._jobs, []
        return jobs

    def check(self, jobs: list[_kernels.HandoffJob]) -> None:
        """Call it after a step. Without this, a job that failed or never ran would leave old numbers that look fine."""
        status = self.native.status()
        self._expected += len(jobs)
        if status.error or status.collected != self._expected:
            _ABANDONED.append(jobs)
            missing = f"{self._expected - status.collected} of the step's {len(jobs)} calls did not complete"
            raise DeviceError(f"the CPU experts failed: {status.error or missing}")


_ABANDONED: list[object] = []  # a stuck thread may still be using these
