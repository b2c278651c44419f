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
from hetero_moe.devices.cpu import Buffer, CpuDevice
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
        lent = []
        for operand in operands:
            is_float = operand.is_floating_point()
            lent.append(self.cpu.empty(1, operand.numel(), np.float32 if is_float else np.int32))
            lent[-1].array = lent[-1].array.reshape(operand.shape)
            _as_tensor(lent[-1]).view(operand.shape).copy_(operand.float() if is_float else operand, non_blocking=True)
        self.cpu.graph = _kernels.Graph(self.cpu.context)
        lent.append(work(*lent))
        self._jobs.append(_kernels.HandoffJob(self.native, self.cpu.graph))
        runtime().call_in_stream(*self._jobs[-1].submit_call)

        def wait() -> Tensor:
            runtime().call_in_stream(*self.native.wait_call)
            result = empty(*lent[-1].array.shape, dtype=torch.float32)
            result.copy_(_as_tensor(lent[-1]).view(result.shape), non_blocking=True)
            lent.clear()  # whatever reuses them is later in the stream
            return result.to(self._dtype)

        return wait

    def wrap(self, work: Callable[[Buffer], Buffer]) -> Callable[[Tensor], Tensor]:
        return lambda x: self.submit(work, x)()

    def take_jobs(self) -> list[_kernels.HandoffJob]:
        """Those since the last call. The stream has their addresses, so keep them for as long as it may run them."""
        jobs, self._jobs = self._jobs, []
        return jobs

    def check(self, jobs: list[_kernels.HandoffJob]) -> None:
        """After a step. Without this, a job that failed or never ran would leave old numbers that look fine."""
        status = self.native.status()
        self._expected += len(jobs)
        if status.error or status.collected != self._expected:
            _ABANDONED.append(jobs)
            missing = f"{self._expected - status.collected} of the step's {len(jobs)} calls did not complete"
            raise DeviceError(f"the CPU experts failed: {status.error or missing}")


_ABANDONED: list[object] = []  # a stuck thread may still be using these
