"""The indexer's scan, which reads each key where it lies and stops at the token's position."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hetero_moe.devices.card.indexer import CardIndexer
from hetero_moe.devices.card.runtime import empty
from hetero_moe.devices.card.tokens import Places
from hetero_moe.devices.step import PAGE_SIZE


@triton.jit(do_not_specialize=["table_width", "scanned_pages"])
def _score(
    queries: tl.tensor, weights: tl.tensor, keys: tl.tensor, sequences: tl.tensor, positions: tl.tensor,
    pages: tl.tensor, out: tl.tensor, table_width: tl.tensor, scanned_pages: tl.tensor, HEADS: tl.constexpr,
    HEADS_PADDED: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr, PAGE: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """A program scores the ROWS keys of one page, of PAGE tokens, for one token."""
    token, index = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if index * PAGE <= tl.load(positions + token):
        head, row = tl.arange(0, HEADS_PADDED)[:, None], tl.arange(0, ROWS)
        dim = tl.arange(0, PADDED)[None, :]
        page = tl.load(pages + tl.load(sequences + token) * table_width + index).to(tl.int64)
        query = tl.load(queries + (token * HEADS + head) * DIM + dim, (head < HEADS) & (dim < DIM), 0)
        key = tl.load(keys + (page * ROWS + row[:, None]) * DIM + dim, dim < DIM, 0)
        products = tl.maximum(tl.dot(query, tl.trans(key)), 0)
        if weights is not None:
            products *= tl.load(weights + token * HEADS + head, head < HEADS, 0).to(tl.float32)
        tl.store(out + (token * scanned_pages + index) * ROWS + row, tl.sum(products, 0))


class FusedIndexer(CardIndexer):
    def _bytes_a_score(self, is_prompt: bool) -> int:
        return 32

    def _scores(self, queries: Tensor, weights: Tensor | None, places: Places, pages: int, is_prompt: bool) -> Tensor:
        (tokens, heads, dim), rows = queries.shape, self._keys.shape[1]
        out = empty(tokens, pages * rows, dtype=torch.float32)
        _score[tokens, pages](
            queries.contiguous(), None if weights is None else weights.contiguous(), self._keys, places.sequences,
            places.positions, places.pages, out, places.pages.shape[1], pages, heads,
            max(16, triton.next_power_of_2(heads)), dim, triton.next_power_of_2(dim), PAGE_SIZE, rows,
        )  # fmt: skip
        return out
