"""Trying one real layer's experts on random tokens, to time them or to check a card against the CPU."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hetero_moe import _kernels
from hetero_moe.devices.card.device import CardDevice
from hetero_moe.devices.card.runtime import upload
from hetero_moe.errors import DeviceError

# Of any token's sum. Rounding costs a few percent, and one wrong expert among eight about half.
_TOLERANCE = 0.1


class Trial:
    def __init__(
        self, device: CardDevice, like: _kernels.ExpertLayer, experts: Sequence[int], tokens: int, k: int
    ) -> None:
        """The tokens choose k of these experts each, in turn."""
        self._device = device
        gate, *_ = like.matrices
        stacks: Sequence[Any] = [like.paging] if like.paging else like.matrices
        self.layer = _kernels.ExpertLayer(*stacks, activation=like.activation)  # with counts of its own
        for stack in range(3):
            if len(biases := like.biases(stack)):
                self.layer.set_biases(stack, biases)
        self._x = np.random.default_rng(0).standard_normal((tokens, gate.cols), np.float32)
        self._ids = np.resize(np.array(experts, np.int32), (tokens, k))
        # Equal weights would hide two of a token's experts in each other's places.
        self._weights = np.resize(np.arange(1, k + 1) / k**2, (tokens, k)).astype(np.float32)
        self._on_cpu = np.empty_like(self._x)

    def run_on_cpu(self) -> None:
        graph = _kernels.Graph(self._device.context)
        mailbox = _kernels.Mailbox()
        graph.submit(mailbox, self.layer, self._x, self._ids, self._weights, self._on_cpu)
        graph.wait(mailbox)
        graph.replay()

    def card_operands(self) -> tuple[Tensor, Tensor, Tensor]:
        return upload(self._x, self._device.choices.dtype), upload(self._ids), upload(self._weights)

    def check(self, on_card: Callable[[Tensor, Tensor, Tensor], Tensor]) -> None:
        self.run_on_cpu()
        try:
            got = on_card(*self.card_operands()).to(torch.float32).cpu().numpy()
        except Exception as error:  # Triton's compiler raises errors of many kinds
            raise DeviceError(f"the card's op has failed: {error}") from None
        errors = np.linalg.norm(got - self._on_cpu, axis=1) / (np.linalg.norm(self._on_cpu, axis=1) + 1e-30)
        if not errors.max() <= _TOLERANCE:
            types = ", ".join(matrix.type for matrix in self.layer.matrices)
            raise DeviceError(f"the card's results differ from the CPU's by {errors.max():.0%}, on a layer of {types}")
