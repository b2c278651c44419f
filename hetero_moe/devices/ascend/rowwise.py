"""Norms, rotary embeddings and the gated activation."""

import torch
import torch_npu
from torch import Tensor

from hetero_moe.devices.card.choices import OpChoices
from hetero_moe.devices.card.ops import UnfusedNorm, unfused_swiglu
from hetero_moe.devices.ops import Norm
from hetero_moe.weights.weight import Weight


class RmsNorm(Norm[Tensor]):
    def __init__(self, choices: OpChoices, weight: Weight, epsilon: float) -> None:
        self._unfused = unfused = UnfusedNorm(weight, epsilon, choices.dtype)
        self.gamma, self.bias, self.epsilon = unfused.gamma, unfused.bias, epsilon
        self._fused = choices.uses_fused("norm")

    def __call__(self, x: Tensor) -> Tensor:
        heads = x.contiguous().view(-1, len(self.gamma))
        if not self._fused:
            return self._unfused(heads, self._unfused.mean_square(heads)).view(x.shape)
        return self._biased(torch_npu.npu_rms_norm(heads, self.gamma, self.epsilon)[0]).view(x.shape)

    def after_adding(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        if not self._fused:
            total = x + residual
            return self(total), total
        normed, _, total = torch_npu.npu_add_rms_norm(x, residual, self.gamma, self.epsilon)
        return self._biased(normed), total

    def _biased(self, x: Tensor) -> Tensor:
        return x if self.bias is None else x + self.bias


def rotate(choices: OpChoices, x: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
    """x is [tokens, heads, width], and may be a slice."""
    rotary_dim = angles.shape[-1]
    rotate_all = _rotate_interleaved if interleaved else _rotate_halves
    rotated = rotate_all(choices, x[..., :rotary_dim].contiguous(), angles)
    return rotated if rotary_dim == x.shape[-1] else torch.cat([rotated, x[..., rotary_dim:]], -1)


def _rotate_halves(choices: OpChoices, x: Tensor, angles: Tensor) -> Tensor:
    _, heads, width = x.shape
    # The tokens go on the op's sequence axis, which has no limit.
    cos, sin = angles[0, None, :, None], angles[1, None, :, None]
    if choices.uses_fused("rotary", width < 896 and heads < 1000, f"{heads} heads of {width}"):
        rotated: Tensor = torch_npu.npu_rotary_mul(x[None], cos, sin)
        return rotated[0]
    partners = torch.cat([-x[..., width // 2 :], x[..., : width // 2]], -1)
    return (x * cos + partners * sin)[0]


def _rotate_interleaved(choices: OpChoices, x: Tensor, angles: Tensor) -> Tensor:
    """The two values of a pair come out apart, one in each half."""
    if choices.uses_fused("rotary", x.shape[-1] == 64, f"interleaved heads of {x.shape[-1]}"):
        cos, sin = angles[0, :, None, None], angles[1, :, None, None]
        rotated: Tensor = torch_npu.npu_interleave_rope(x[:, :, None], cos, sin)
        return rotated[:, :, 0]
    return _rotate_halves(choices, torch.cat([x[..., 0::2], x[..., 1::2]], -1), angles)


def swiglu(choices: OpChoices, both: Tensor) -> Tensor:
    """Each row is the gate's values, then the up projection's."""
    if not choices.uses_fused("swiglu"):
        return unfused_swiglu(both)
    gated: Tensor = torch_npu.npu_swiglu(both)
    return gated
