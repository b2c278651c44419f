"""Linear layers: the choice among static W8A8, dynamic W8A8 and floats, and their weights as torch takes them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hetero_moe.devices.card.choices import OpChoices
from hetero_moe.devices.card.companions import widened
from hetero_moe.devices.card.runtime import upload, upload_bias
from hetero_moe.devices.card.traits import LONGEST_INT8_SIDE, held_as_int8
from hetero_moe.weights.params import Role
from hetero_moe.weights.quantizers import int8_rows
from hetero_moe.weights.tensor import Floats
from hetero_moe.weights.weight import Int8Scales, Weight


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


Linear = Callable[[Tensor], Tensor]


def joined_int8(weights: Sequence[Weight]) -> tuple[Tensor, Tensor]:
    """Like `int8_of`, for matrices set one below another."""
    levels, scales = zip(*map(int8_of, weights), strict=True)
    return torch.cat(levels, -2), torch.cat(scales, -1)


def joined_bias(weights: Sequence[Weight], bias_of: Callable[[Weight], Floats | None]) -> Floats:
    """With zeros for the layers that have none."""
    biases = [(bias_of(weight), np.zeros(weight.main.rows, np.float32)) for weight in weights]
    return np.concatenate([zeros if bias is None else bias for bias, zeros in biases])


class Form(NamedTuple):
    """How a layer's matmul runs. Layers of the same form can be one matmul.

    The op before such a layer may hand it its input already in this form, which saves a kernel.
    """

    dtype: torch.dtype  # of its weights on the card
    input_scale: float = 0  # for static W8A8
    input_offset: float = 0

    @property
    def is_dynamic(self) -> bool:
        return self.dtype is torch.int8 and not self.input_scale


class Linears(ABC):
    def __init__(self, choices: OpChoices) -> None:
        self._choices, self._dtype = choices, choices.dtype
        self._loaded: dict[object, Linear] = {}

    def can_join(self, weights: Sequence[Weight]) -> bool:
        forms = {self._form(weight) for weight in weights}
        is_too_long = sum(weight.main.rows for weight in weights) > LONGEST_INT8_SIDE
        return len(forms) == 1 and not (forms.pop().dtype is torch.int8 and is_too_long)

    def input_form(self, readers: Sequence[Weight]) -> Form:
        """The form that all of these layers take; or if there is none, that of any activation."""
        forms = {Form(self._dtype) if weight.on_host else self._form(weight) for weight in readers}
        return forms.pop() if len(forms) == 1 else Form(self._dtype)

    def load(self, weights: Sequence[Weight]) -> Linear:
        """One matmul, whose result is the layers' outputs side by side. They must pass `can_join`."""
        key = tuple(weight.main for weight in weights)  # a tensor that all layers use, as a rotation, is held once
        if key not in self._loaded:
            self._loaded[key] = self._new(weights)
        return self._loaded[key]

    def _form(self, weight: Weight) -> Form:
        if weight.main.type == "I8" and not held_as_int8(weight):
            self._choices.note_slow_route(
                f"floats for {weight.param.name} (the int8 matmul takes sides of up to 65,535)"
            )
        if not held_as_int8(weight) or not self._choices.uses_fused("matmul"):
            return Form(torch.float32 if weight.param.role is Role.ROUTER else self._dtype)
        if not weight.is_static:
            return Form(torch.int8)
        int8 = weight.int8_scales()
        return Form(torch.int8, int8.input_scale, int8.input_offset)

    def _new(self, weights: Sequence[Weight]) -> Linear:
        if len(weights[0].main.shape) == 3:
            return self._per_head(weights[0])
        form = self._form(weights[0])
        if form.dtype is not torch.int8:
            matrix = upload(torch.cat([floats_of(weight, form.dtype) for weight in weights]))
            bias = upload_bias(joined_bias(weights, Weight.float_bias), form.dtype)
            return lambda x: torch.nn.functional.linear(widened(x, form.dtype), matrix, bias)
        levels, scales = joined_int8(weights)
        if not form.input_scale:
            return self._dynamic(levels, scales, joined_bias(weights, Weight.bias))
        biases = np.concatenate([weight.int8_scales().biases for weight in weights])
        return self._static(levels, Int8Scales(scales.numpy(), biases, form.input_scale, form.input_offset))

    def _per_head(self, stack: Weight) -> Linear:
        matrices = upload(floats_of(stack, self._dtype))  # [heads, outputs, inputs]
        bias = upload_bias(stack.float_bias(), self._dtype)

        def linear(x: Tensor) -> Tensor:
            by_head = x.view(len(x), len(matrices), -1).transpose(0, 1)
            y = torch.bmm(by_head, matrices.transpose(1, 2)).transpose(0, 1).contiguous().flatten(1)
            return y if bias is None else y + bias

        return linear

    @abstractmethod
    def _dynamic(self, levels: Tensor, scales: Tensor, bias: Floats) -> Linear:
        """W8A8 with a scale for each token. The operands are on the host."""

    @abstractmethod
    def _static(self, levels: Tensor, int8: Int8Scales) -> Linear: ...
