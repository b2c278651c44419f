"""Sinkhorn's rounds in one kernel, where plain torch would take over a hundred."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from hetero_moe.devices.card.runtime import empty

_TOKENS = 16  # that one program takes


@triton.jit(do_not_specialize=["tokens"])
def _sinkhorn(
    logits: tl.tensor, out: tl.tensor, epsilon: tl.tensor, stride: tl.tensor, tokens: tl.tensor, ROUNDS: tl.constexpr,
    SIZE: tl.constexpr, PADDED: tl.constexpr, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None, None]
    row, column = tl.arange(0, PADDED)[None, :, None], tl.arange(0, PADDED)[None, None, :]
    inside = (token < tokens) & (row < SIZE) & (column < SIZE)
    matrix = tl.load(logits + token * stride + row * SIZE + column, inside, -1e30).to(tl.float32)
    matrix = tl.exp(matrix - tl.max(matrix, 2, keep_dims=True))
    matrix = tl.where(inside, matrix / tl.sum(matrix, 2, keep_dims=True) + epsilon, 0)
    matrix /= tl.sum(matrix, 1, keep_dims=True) + epsilon
    for _ in range(ROUNDS - 1):
        matrix /= tl.sum(matrix, 2, keep_dims=True) + epsilon
        matrix /= tl.sum(matrix, 1, keep_dims=True) + epsilon
    tl.store(out + (token * SIZE + column) * SIZE + row, matrix, inside)


def sinkhorn(logits: Tensor, rounds: int, epsilon: float) -> Tensor:
    out, size = empty(*logits.shape, dtype=torch.float32), math.isqrt(logits.shape[1])
    sizes = rounds, size, triton.next_power_of_2(size), _TOKENS
    _sinkhorn[(triton.cdiv(len(out), _TOKENS),)](logits, out, epsilon, logits.stride(0), len(out), *sizes)
    return out
