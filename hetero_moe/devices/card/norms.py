"""RMS norms in plain torch."""

import torch
from torch import Tensor

from hetero_moe.devices.card.runtime import upload, upload_bias
from hetero_moe.devices.ops import Norm, ShardedNorm
from hetero_moe.weights.weight import Weight


class NormWeights:
    def __init__(self, weight: Weight, epsilon: float, dtype: torch.dtype) -> None:
        self.gamma = upload(weight.main.floats(), dtype)
        self.bias = upload_bias(weight.bias(), dtype)
        self.epsilon = epsilon


class UnfusedShardedNorm(NormWeights, ShardedNorm[Tensor]):
    def mean_square(self, x: Tensor) -> Tensor:
        wide = x.float()
        return (wide * wide).mean(-1, keepdim=True)

    def __call__(self, x: Tensor, mean_square: Tensor) -> Tensor:
        normed = (x.float() * (mean_square + self.epsilon).rsqrt()).to(x.dtype) * self.gamma
        return normed if self.bias is None else normed + self.bias


class UnfusedNorm(Norm[Tensor]):
    def __init__(self, weight: Weight, epsilon: float, dtype: torch.dtype) -> None:
        self._whole = UnfusedShardedNorm(weight, epsilon, dtype)

    def __call__(self, x: Tensor) -> Tensor:
        heads = x.contiguous().view(-1, len(self._whole.gamma))
        return self._whole(heads, self._whole.mean_square(heads)).view(x.shape)

    def after_adding(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        total = x + residual
        return self(total), total
