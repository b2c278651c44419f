"""One module's tensors, checked against the layout, and what they mean."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hetero_moe.errors import InputError
from hetero_moe.weights.layout import Module, Role
from hetero_moe.weights.tensor import FLOAT_TYPES, Floats, Tensor

BLOCK_TYPES = ("Q4_K", "Q6_K", "Q8_0")
_STATIC = ("input_scale", "input_offset", "deq_scale", "quant_bias")
# What msModelSlim may store beside an int8 weight.
_W8A8_TYPES = {
    "weight_scale": FLOAT_TYPES,
    "weight_offset": (*FLOAT_TYPES, "I8"),
    "input_scale": FLOAT_TYPES,
    "input_offset": (*FLOAT_TYPES, "I8"),
    "deq_scale": ("F32", "I64"),
    "quant_bias": ("I32",),
}


@dataclass(frozen=True)
class Int8Scales:
    """y = (round(x / input_scale + input_offset) . weight + biases) * scales.

    An input_scale of 0 means dynamic: each token has its own, max |x| / 127, which then multiplies y as well.
    """

    scales: Floats
    biases: NDArray[np.int32]
    input_scale: float = 0
    input_offset: float = 0


@dataclass(frozen=True)
class Weight:
    module: Module
    tensors: Mapping[str, Tensor]  # by suffix

    def __post_init__(self) -> None:
        module, main = self.module, self.main
        if main.shape != module.shape:
            raise InputError(f"{main.origin} has the shape {main.shape}, but the model's config implies {module.shape}")
        types: tuple[str, ...] = FLOAT_TYPES if module.role is Role.NORM else FLOAT_TYPES + BLOCK_TYPES
        if module.role not in (Role.NORM, Role.EMBEDDING):
            types += ("I8",)
        _check_type(main, types)
        extras: dict[str, tuple[str, ...]] = dict(_W8A8_TYPES) if main.type == "I8" else {}
        if module.role not in (Role.EMBEDDING, Role.EXPERTS):
            extras["bias"] = FLOAT_TYPES
        for suffix in self.tensors.keys() - {"weight"}:
            tensor = self.tensors[suffix]
            if suffix not in extras:
                raise InputError(f"{tensor.origin} has no meaning beside a {main.type} weight")
            _check_type(tensor, extras[suffix])
            count = 1 if suffix.startswith("input_") else main.cols if module.role is Role.NORM else main.rows
            if math.prod(tensor.shape) != count:
                raise InputError(f"{tensor.origin} has the shape {tensor.shape}, but should hold {count} values")
        needed = _STATIC if self.is_static else ("weight_scale",) * (main.type == "I8") + ("bias",) * module.needs_bias
        if missing := [suffix for suffix in needed if suffix not in self.tensors]:
            raise InputError(f"{main.origin} comes without its {missing[0]}")
        if main.type == "I8" and main.cols % 32:
            raise InputError(f"{main.origin}: W8A8 rows must be a multiple of 32 long, not {main.cols}")

    @property
    def main(self) -> Tensor:
        return self.tensors["weight"]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    @property
    def is_static(self) -> bool:
        return any(suffix in self.tensors for suffix in _STATIC)

    def bias(self) -> Floats | None:
        """The bias that is still to be added. A static W8A8 layer has its own inside `quant_bias`."""
        return self._vector("bias") if "bias" in self.tensors and not self.is_static else None

    def int8_scales(self) -> Int8Scales:
        if not self.is_static:
            if "weight_offset" in self.tensors and self._vector("weight_offset").any():
                raise InputError(f"{self.tensors['weight_offset'].origin} is not zero; W8A8 weights must be symmetric")
            return Int8Scales(self._vector("weight_scale"), np.zeros(self.main.rows, np.int32))
        input_scale = self._vector("input_scale").item()
        if input_scale <= 0:
            raise InputError(f"{self.tensors['input_scale'].origin} is not positive")
        biases = self.tensors["quant_bias"].values().reshape(-1)
        return Int8Scales(self._vector("deq_scale"), biases, input_scale, self._vector("input_offset").item())

    def _vector(self, suffix: str) -> Floats:
        tensor = self.tensors[suffix]
        # For float16 models, deq_scale is an int64 with float32 bits in its low half.
        values = tensor.values().astype(np.uint32).view(np.float32) if tensor.type == "I64" else tensor.floats()
        if not np.isfinite(values).all():
            raise InputError(f"{tensor.origin} holds NaN or infinity")
        return values.reshape(-1)


def _check_type(tensor: Tensor, types: tuple[str, ...]) -> None:
    if tensor.type not in types:
        raise InputError(f"{tensor.origin} has the unsupported type {tensor.type} (supported: {', '.join(types)})")
