"""Linear layers: the choice among static W8A8, dynamic W8A8 and floats, and their weights as torch takes them."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from hetero_moe.devices.card.footprint import held_as_int8
from hetero_moe.devices.card.runtime import upload, upload_bias
from hetero_moe.devices.card.settings import Settings
from hetero_moe.weights.quantizers import int8_rows
from hetero_moe.weights.weight import Weight


def floats_of(weight: Weight, dtype: torch.dtype) -> Tensor:
    """On the host."""
    values = torch.empty(weight.main.rows, weight.main.cols, dtype=dtype)
    for start, stop in weight.main.spans():
        values[start:stop] = torch.from_numpy(weight.dequantized(start, stop))
    return values.view(weight.main.shape)


def int8_of(weight: Weight) -> tuple[Tensor, Tensor]:
    """On the host: levels, and a scale for each row."""
    tensor = weight.main
    levels = np.empty((tensor.rows, tensor.cols), np.int8)
    scales = weight.int8_scales().scales if tensor.type == "I8" else np.empty(tensor.rows, np.float32)
    for start, stop in tensor.spans():
        if tensor.type == "I8":
            levels[start:stop] = tensor.read(start, stop).view(np.int8)
        else:
            levels[start:stop], scales[start:stop, None] = int8_rows(weight.dequantized(start, stop), tensor.origin)
    return torch.from_numpy(levels).view(tensor.shape), torch.tensor(scales).view(tensor.shape[:-1])


class Linears(ABC):
    def __init__(self, settings: Settings) -> None:
        self._settings, self._dtype = settings, settings.dtype
        self._last: tuple[Tensor, tuple[Tensor, Tensor]] | None = None
        self._loaded: dict[object, Callable[[Tensor], Tensor]] = {}

    def load(self, weight: Weight) -> Callable[[Tensor], Tensor]:
        """Each tensor is held once, however many layers use it, as all do a rotation's."""
        if weight.main not in self._loaded:
            self._loaded[weight.main] = self._new(weight)
        return self._loaded[weight.main]

    def _new(self, weight: Weight) -> Callable[[Tensor], Tensor]:
        if weight.main.type == "I8" and not held_as_int8(weight):
            self._settings.note(f"floats for {weight.module.name} (the int8 matmul takes sides of up to 65,535)")
        if held_as_int8(weight) and self._settings.fused("matmul"):
            return self._static(weight) if weight.is_static else self._dynamic(weight)
        # A router's near ties are too fine for 16 bits.
        dtype = torch.float32 if weight.module.name.endswith(".ffn_gate_inp") else self._dtype
        matrix, added = upload(floats_of(weight, dtype)), upload_bias(weight.float_bias(), dtype)
        return lambda x: torch.nn.functional.linear(x.to(dtype), matrix, added)

    def _quantized(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Neighbours that read one input (q, k and v; gate and up) share this."""
        if self._last is None or self._last[0] is not x:
            self._last = x, self._quantize(x)
        return self._last[1]

    @abstractmethod
    def _quantize(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """int8 levels, and a scale for each token."""

    @abstractmethod
    def _dynamic(self, weight: Weight) -> Callable[[Tensor], Tensor]: ...

    @abstractmethod
    def _static(self, weight: Weight) -> Callable[[Tensor], Tensor]: ...
