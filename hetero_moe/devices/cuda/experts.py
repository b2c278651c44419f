"""Experts on the card: one grouped matmul, which unpacks weights as it goes. Nothing in it waits for the host."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hetero_moe.devices.card.activation import activate
from hetero_moe.devices.card.bank import Bank, Stack
from hetero_moe.devices.card.runtime import zeros
from hetero_moe.devices.cuda.tiles import read_tiles
from hetero_moe.devices.cuda.traits import CUDA

_ROWS = 64  # of a matrix, for one program


@triton.jit
def _grouped(
    x: tl.tensor, data: tl.tensor, scales: tl.tensor, biases: tl.tensor, order: tl.tensor, starts: tl.tensor,
    out: tl.tensor, slots: tl.tensor, SHARING: tl.constexpr, TYPE: tl.constexpr, SLOT_BYTES: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, SLOTS: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    """out[pair] = its slot's matrix times x[pair // SHARING]. `order` lists the (token, choice) pairs by slot, and
    slot s has those from starts[s] to starts[s + 1]. A program finds its slot by counting blocks of M pairs."""
    every = tl.arange(0, SLOTS)
    blocks = tl.cdiv(tl.load(starts + every + 1, every < slots, 0) - tl.load(starts + every, every < slots, 0), M)
    is_before = tl.cumsum(blocks, 0) <= tl.program_id(0)
    slot = tl.sum(is_before.to(tl.int32))
    if slot < slots:
        at = tl.load(starts + slot) + (tl.program_id(0) - tl.sum(tl.where(is_before, blocks, 0))) * M + tl.arange(0, M)
        live = (at < tl.load(starts + slot + 1))[:, None]
        pair, wanted = tl.load(order + at[:, None], live, 0), tl.program_id(1) * N + tl.arange(0, N)[None, :]
        row, matrix, run = wanted % ROWS, data + slot.to(tl.int64) * SLOT_BYTES, tl.arange(0, 32)
        sums = tl.zeros([M, N], tl.float32)
        for k in range(0, COLS, 32):
            a = tl.load(x + pair // SHARING * COLS + k + run[None, :], live & (k + run[None, :] < COLS), 0)
            if TYPE == "I8":
                b = tl.load(matrix + (k + run[:, None]) * ROWS + row, k + run[:, None] < COLS, 0).to(tl.float32)
            else:
                b = read_tiles(matrix + row // 16 * (SLOT_BYTES // (ROWS // 16)), row % 16, k, TYPE)
            sums = tl.dot(a, b.to(a.dtype), sums)
        if TYPE == "I8":
            sums *= tl.load(scales + slot * ROWS + row)
        if biases is not None:
            sums += tl.load(biases + slot * ROWS + row)
        tl.store(out + pair * ROWS + wanted, sums, live & (wanted < ROWS))


class CudaBank(Bank):
    card = CUDA

    def run(self, x: Tensor, slots: Tensor, weights: Tensor) -> Tensor:
        tokens, k = slots.shape
        gate, up, down = self.stacks
        listed, order = slots.flatten().sort()
        starts = torch.searchsorted(
            listed, torch.arange(self.slots + 1, dtype=listed.dtype, device=x.device), out_int32=True
        )
        m = 16 if tokens * k <= 32 * self.slots else 64
        blocks = min(tokens * k, triton.cdiv(tokens * k, m) + self.slots)

        def multiply(stack: Stack, rows: Tensor, sharing: int) -> Tensor:
            out = zeros(tokens * k, stack.rows, dtype=x.dtype)  # the rows of absent experts stay zero
            sizes = stack.data[0].nbytes, stack.rows, stack.cols, triton.next_power_of_2(self.slots + 1), m, _ROWS
            operands = rows.contiguous(), stack.data, stack.scales, stack.biases, order, starts, out, self.slots
            _grouped[blocks, triton.cdiv(stack.rows, _ROWS)](*operands, sharing, stack.type, *sizes)
            return out

        middle = activate(self.activation, multiply(gate, x, k), multiply(up, x, k))
        terms = multiply(down, middle, 1)
        return torch.bmm(weights.to(x.dtype)[:, None], terms.view(tokens, k, -1))[:, 0]
