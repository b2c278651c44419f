"""Paged attention. Lengths and page tables are read on the card, so one graph serves every step of its size."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from hetero_moe.devices.card.runtime import empty
from hetero_moe.devices.ops import PAGE_SIZE, Attention, KvCache, Step

_PROGRAMS = 256  # enough to fill a card; decode splits each context until it has about so many
_MOST_SPLITS = 32


@triton.jit(do_not_specialize=["table_width", "splits"])
def _attend(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, starts: tl.tensor, lengths: tl.tensor, pages: tl.tensor,
    out: tl.tensor, logs: tl.tensor, table_width: tl.tensor, splits: tl.tensor, scale: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr, EXTRA: tl.constexpr,
    EXTRA_PADDED: tl.constexpr, PAGE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes ROWS (token, head) pairs of one KV head of one sequence, over one split of its context.

    Queries and keys are DIM + EXTRA wide. Without `values`, a key's first DIM are its value, as in MLA. `out` is
    [tokens, heads, splits, DIM], and `logs` gets the logarithm of each split's weight.
    """
    block, sequence = tl.program_id(0), tl.program_id(1)
    head, split = tl.program_id(2) // splits, tl.program_id(2) % splits
    start, length = tl.load(starts + sequence), tl.load(lengths + sequence)
    tokens = tl.load(starts + sequence + 1) - start
    if block * ROWS < tokens * GROUP:
        row = block * ROWS + tl.arange(0, ROWS)
        dim = tl.arange(0, PADDED)[None, :]
        extra = tl.arange(0, EXTRA_PADDED)[None, :]
        live, position = row < tokens * GROUP, length - tokens + row // GROUP
        at = ((start + row // GROUP).to(tl.int64) * KV_HEADS + head) * GROUP + row % GROUP
        query_at = queries + at[:, None] * (DIM + EXTRA)
        query = tl.load(query_at + dim, live[:, None] & (dim < DIM), 0)
        if EXTRA:
            query_rope = tl.load(query_at + DIM + extra, live[:, None] & (extra < EXTRA), 0)
        end = tl.minimum(length, length - tokens + (block * ROWS + ROWS - 1) // GROUP + 1)
        share = tl.cdiv(tl.cdiv(end, KEYS), splits) * KEYS
        # An online softmax: each row's largest score so far, the sum of its exponentials, and its weighted values.
        top = tl.full([ROWS], -1e30, tl.float32)
        weight = tl.zeros([ROWS], tl.float32)
        sums = tl.zeros([ROWS, PADDED], tl.float32)
        for first in range(split * share, tl.minimum(end, (split + 1) * share), KEYS):
            page, place = tl.load(pages + sequence * table_width + first // PAGE), first + tl.arange(0, KEYS)
            slot, seen = ((page.to(tl.int64) * PAGE + place % PAGE) * KV_HEADS + head)[:, None], place[:, None] < end
            key = tl.load(keys + slot * (DIM + EXTRA) + dim, seen & (dim < DIM), 0)
            scores = tl.dot(query, tl.trans(key))
            if EXTRA:
                rest = tl.load(keys + slot * (DIM + EXTRA) + DIM + extra, seen & (extra < EXTRA), 0)
                scores = tl.dot(query_rope, tl.trans(rest), scores)
            scores = tl.where(place[None, :] <= position[:, None], scores * scale, float("-inf"))
            new_top = tl.maximum(top, tl.max(scores, 1))
            shares, kept = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
            value = key if values is None else tl.load(values + slot * DIM + dim, seen & (dim < DIM), 0)
            sums = tl.dot(shares.to(value.dtype), value, sums * kept[:, None])
            top, weight = new_top, weight * kept + tl.sum(shares, 1)
        weight = tl.maximum(weight, 1e-30)  # a split may be empty
        tl.store(out + (at[:, None] * splits + split) * DIM + dim, sums / weight[:, None], live[:, None] & (dim < DIM))
        if logs is not None:
            tl.store(logs + at * splits + split, top + tl.log(weight), live)


def _attention(
    step: Step[Tensor], queries: Tensor, keys: Tensor, values: Tensor | None, dim: int, scale: float
) -> Tensor:
    """From [tokens, heads, width] to [tokens, heads, dim]."""
    tokens, heads, width = queries.shape
    sequences, table_width = step.pages.shape
    kv_heads = keys.shape[-1] // width
    longest_query = int(np.diff(step.on_host.query_starts).max())
    is_decode = longest_query == 1
    # A program's tile of scores, sized for the 99 kB of shared memory that consumer cards have.
    tile_rows = 16 if dim > 256 or is_decode else 64
    tile_keys = 64 if dim <= 128 else 32
    blocks = triton.cdiv(longest_query * heads // kv_heads, tile_rows)
    splits = min(triton.cdiv(_PROGRAMS, blocks * sequences * kv_heads), _MOST_SPLITS, table_width) if is_decode else 1
    out = empty(tokens, heads, splits, dim, dtype=torch.float32 if splits > 1 else queries.dtype)
    logs = empty(tokens, heads, splits, dtype=torch.float32) if splits > 1 else None
    padded, extra_padded = (max(16, triton.next_power_of_2(each)) for each in (dim, width - dim))
    _attend[blocks, sequences, kv_heads * splits](
        queries, keys, values, step.query_starts, step.lengths, step.pages, out, logs, table_width, splits, scale,
        kv_heads, heads // kv_heads, dim, padded, width - dim, extra_padded, PAGE_SIZE, tile_rows, tile_keys,
        num_stages=2,
    )  # fmt: skip
    if logs is None:
        return out[:, :, 0]
    split_weights = logs.softmax(-1)[:, :, None]
    return (split_weights @ out)[:, :, 0].to(queries.dtype)


def _store(cache: Tensor, slots: Tensor, rows: Tensor) -> None:
    cache.view(-1, cache.shape[-1]).index_copy_(0, slots.long(), rows)


class PagedAttention(Attention[Tensor]):
    def __init__(self, cache: KvCache, heads: int, scale: float) -> None:
        self._heads, self._value_dim, self._scale = heads, cache.layout.value_dim, scale
        self._keys: Tensor = cache.memory[0]
        self._values: Tensor | None = None if cache.layout.is_latent else cache.memory[1]

    def store(self, keys: Tensor, values: Tensor, step: Step[Tensor]) -> None:
        _store(self._keys, step.slots, keys)
        if self._values is not None:
            _store(self._values, step.slots, values)

    def attend(self, queries: Tensor, step: Step[Tensor]) -> Tensor:
        queries = queries.contiguous().view(len(queries), self._heads, -1)
        return _attention(step, queries, self._keys, self._values, self._value_dim, self._scale).flatten(1)
