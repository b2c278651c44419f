"""What an op has worked out about a tensor, for later ops of the same step. Models pass on only the tensor itself."""

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

_companions = WeakIdKeyDictionary()


def with_companion(x: Tensor, companion: Tensor) -> Tensor:
    """For int8 levels it is each token's scale. For any other tensor it is the same values in a wider type."""
    _companions[x] = companion
    return x


def token_scales_of(levels: Tensor) -> Tensor:
    scales: Tensor = _companions[levels]
    return scales


def widened(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Like `x.to`, but at most one kernel however often it is asked. x must not be written to afterwards."""
    if x.dtype is dtype:
        return x
    if x not in _companions:
        _companions[x] = x.to(dtype)
    wide: Tensor = _companions[x]
    return wide
