"""Paged attention. Lengths and page tables are read on the card, so one graph serves every step of its size."""

from typing import NamedTuple, Self

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from hetero_moe.devices.card.companions import widened
from hetero_moe.devices.card.runtime import empty
from hetero_moe.devices.card.sequences import count_decoding
from hetero_moe.devices.ops import MAX_DECODE_QUERIES, PAGE_SIZE, Attention, KvCache, Step

_PROGRAMS = 256  # enough to fill a card; each context is split until there are about so many
_MOST_SPLITS = 32
_MERGED_HEADS = 4  # by one program


@triton.jit(do_not_specialize=["table_width", "splits", "first_row"])
def _attend(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, starts: tl.tensor, lengths: tl.tensor, pages: tl.tensor,
    out: tl.tensor, logs: tl.tensor, table_width: tl.tensor, splits: tl.tensor, first_row: tl.tensor, scale: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr, EXTRA: tl.constexpr,
    EXTRA_PADDED: tl.constexpr, PAGE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes ROWS (token, head) pairs of one KV head of one sequence, over one split of its context.

    Queries and keys are DIM + EXTRA wide. Without `values`, a key's first DIM are its value, as in MLA. `out` is
    [tokens, heads, splits, DIM], and `logs` gets the logarithm of each split's weight. Their rows, and the
    queries', start at the step's `first_row`.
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
        at = ((start - first_row + row // GROUP).to(tl.int64) * KV_HEADS + head) * GROUP + row % GROUP
        query_at = queries + at[:, None] * (DIM + EXTRA)
        query = tl.load(query_at + dim, live[:, None] & (dim < DIM), 0)
        if EXTRA:
            query_rope = tl.load(query_at + DIM + extra, live[:, None] & (extra < EXTRA), 0)
        end = tl.minimum(length, length - tokens + (block * ROWS + ROWS - 1) // GROUP + 1)
        # At least a page, so that a table of any width gives the same bits.
        share = tl.maximum(PAGE, tl.cdiv(tl.cdiv(end, KEYS), splits) * KEYS)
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


@triton.jit(do_not_specialize=["splits"])
def _merge_splits(
    parts: tl.tensor, logs: tl.tensor, out: tl.tensor, splits: tl.tensor, DIM: tl.constexpr, PADDED: tl.constexpr,
    HEADS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes ROWS heads of a token. It adds the splits in order, so empty ones at the end change no bit."""
    head, dim = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
    at, inside = tl.program_id(0).to(tl.int64) * HEADS + head, (head < HEADS) & (dim < DIM)
    top = tl.full([ROWS, 1], -1e30, tl.float32)
    weight = tl.zeros([ROWS, 1], tl.float32)
    sums = tl.zeros([ROWS, PADDED], tl.float32)
    for split in range(splits):
        log = tl.load(logs + at * splits + split, head < HEADS, 0)
        new_top = tl.maximum(top, log)
        share, kept = tl.exp(log - new_top), tl.exp(top - new_top)
        sums = sums * kept + share * tl.load(parts + (at * splits + split) * DIM + dim, inside, 0)
        top, weight = new_top, weight * kept + share
    tl.store(out + at * DIM + dim, sums / weight, inside)


class Sequences(NamedTuple):
    """Neighbouring sequences of a step, for one launch."""

    starts: Tensor
    lengths: Tensor
    pages: Tensor
    first_row: int
    longest_query: int  # that any of them may have, in any replay

    @classmethod
    def decoding(cls, step: Step[Tensor], count: int) -> Self:
        return cls(step.query_starts, step.lengths, step.pages[:count], 0, min(count, MAX_DECODE_QUERIES))

    @classmethod
    def prompts(cls, step: Step[Tensor], first: int, stop: int) -> Self:
        starts = step.on_host.query_starts[first : stop + 1]
        tables = step.query_starts[first:], step.lengths[first:], step.pages[first:stop]
        return cls(*tables, int(starts[0]), int(np.diff(starts).max()))


def attention(
    sequences: Sequences, queries: Tensor, keys: Tensor, values: Tensor | None, dim: int, scale: float
) -> Tensor:
    """From those sequences' [tokens, heads, width] to [tokens, heads, dim]."""
    tokens, heads, width = queries.shape
    count, table_width = sequences.pages.shape
    kv_heads = keys.shape[-1] // width
    most_rows = sequences.longest_query * heads // kv_heads
    # A program's tile of scores, sized for the 99 kB of shared memory that consumer cards have. A token and its drafts
    # share a tile as far as they fit, and so one read of the context.
    tile_rows = 16 if dim > 256 or most_rows <= 16 else 64
    tile_keys = 64 if dim <= 128 else 32
    programs = kv_heads * max(count, triton.cdiv(tokens * heads // kv_heads, tile_rows))
    splits = min(triton.cdiv(_PROGRAMS, programs), _MOST_SPLITS, table_width)
    out = empty(tokens, heads, dim, dtype=queries.dtype)
    parts = empty(tokens, heads, splits, dim, dtype=torch.float32) if splits > 1 else out
    logs = empty(tokens, heads, splits, dtype=torch.float32) if splits > 1 else None
    padded, extra_padded = (max(16, triton.next_power_of_2(each)) for each in (dim, width - dim))
    _attend[triton.cdiv(most_rows, tile_rows), count, kv_heads * splits](
        queries, keys, values, sequences.starts, sequences.lengths, sequences.pages, parts, logs, table_width, splits,
        sequences.first_row, scale, kv_heads, heads // kv_heads, dim, padded, width - dim, extra_padded, PAGE_SIZE,
        tile_rows, tile_keys, num_stages=2,
    )  # fmt: skip
    if splits > 1:
        _merge_splits[tokens, triton.cdiv(heads, _MERGED_HEADS)](
            parts, logs, out, splits, dim, padded, heads, _MERGED_HEADS
        )
    return out


def _store(cache: Tensor, slots: Tensor, rows: Tensor) -> None:
    cache.view(-1, cache.shape[-1]).index_copy_(0, widened(slots, torch.int64), rows)


class PagedAttention(Attention[Tensor]):
    def __init__(self, cache: KvCache, heads: int, scale: float) -> None:
        self._heads, self._value_dim, self._scale = heads, cache.layout.value_dim, scale
        self._keys, self._values = cache.memory

    def store(self, keys: Tensor, values: Tensor, step: Step[Tensor]) -> None:
        _store(self._keys, step.slots, keys)
        _store(self._values, step.slots, values)

    def attend(self, queries: Tensor, step: Step[Tensor]) -> Tensor:
        """Decoding sequences have a launch of their own, so that a prompt beside them does not stop their splits."""
        queries, decoding = queries.contiguous().view(len(queries), self._heads, -1), count_decoding(step)
        launches = [(Sequences.decoding(step, decoding), queries[:decoding])] if decoding else []
        if decoding < len(queries):
            launches.append((Sequences.prompts(step, decoding, len(step.lengths)), queries[decoding:]))
        pieces = [attention(*each, self._keys, self._values, self._value_dim, self._scale) for each in launches]
        return (torch.cat(pieces) if len(pieces) > 1 else pieces[0]).flatten(1)
