"""Paged attention on `npu_fused_infer_attention_score` (its first version: CANN 8.3's), and in unfused torch ops."""

import functools
from typing import Any

import numpy as np
import torch
import torch_npu
from torch import Tensor
from torch.nn.functional import pad

from hetero_moe.devices.ascend.steps import AscendSteps
from hetero_moe.devices.ascend.traits import ASCEND
from hetero_moe.devices.card.choices import OpChoices
from hetero_moe.devices.card.latent import PIECE_BYTES
from hetero_moe.devices.card.runtime import upload, zeros
from hetero_moe.devices.card.sequences import prompts
from hetero_moe.devices.ops import PAGE_SIZE, Attention, KvCache, KvLayout, Step

_CAUSAL = 3  # the op's sparse mode in which the last query sees the last key
_WIDE_HEAD_DIM = 256


def cache_widths(layout: KvLayout) -> list[int]:
    """The op takes a latent and its RoPE key as two tensors. Other caches are keys and values, with padded heads."""
    if layout.is_latent:
        return [layout.value_dim, layout.key_dim - layout.value_dim]
    return [layout.heads * max(dim, ASCEND.min_head_dim) for dim in (layout.key_dim, layout.value_dim)]


@functools.cache
def causal_mask() -> Tensor:
    """The op wants this one for every length."""
    return upload(np.triu(np.ones((2048, 2048), np.int8), 1))


def store(cache: Tensor, slots: Tensor, rows: Tensor) -> None:
    rows = rows.contiguous().view(len(slots), -1)
    torch_npu.npu_scatter_nd_update_(cache.view(-1, cache.shape[-1]), slots.view(-1, 1), rows)


def unfused_attention(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """One sequence, in [positions, heads, width]. The queries are its last positions."""
    length, kv_heads, _ = keys.shape
    _, heads, width = queries.shape
    keys, values = keys.float().permute(1, 2, 0), values.float().transpose(0, 1)
    key_positions = torch.arange(length, device="npu")
    query_positions = key_positions[length - len(queries) :]
    step, pieces = max(1, PIECE_BYTES // (4 * length * heads)), []
    for piece, positions in zip(torch.split(queries, step), torch.split(query_positions, step), strict=True):
        rows = piece.float().transpose(0, 1).reshape(kv_heads, -1, width)  # [KV heads, their heads x tokens, width]
        scores = (torch.bmm(rows, keys) * scale).view(heads, len(piece), length)
        scores = scores.masked_fill(key_positions > positions[:, None], -1e30)
        sums = torch.bmm(scores.softmax(-1).view(kv_heads, -1, length), values)
        pieces.append(sums.view(heads, len(piece), -1).transpose(0, 1))
    return torch.cat(pieces).to(queries.dtype)


def _takes_wide_heads(choices: OpChoices) -> bool:
    """The op's documents list no heads of 256, but vllm-ascend runs Qwen3-Next on it. So the installed release is
    asked, with one token."""
    if "attention" in choices.avoided:
        return True  # the op will not be used anyway, and must not be called
    page = zeros(1, PAGE_SIZE, _WIDE_HEAD_DIM, dtype=choices.dtype)
    queries, table = zeros(1, 2, _WIDE_HEAD_DIM, dtype=choices.dtype), zeros(1, 1, dtype=torch.int32)
    options = paged_options(queries, 1, [1], [1], table)
    trial = functools.partial(torch_npu.npu_fused_infer_attention_score, queries, page, page, **options)
    return choices.passes_trial("wide heads", trial)


def causal_options(ends: list[int], lengths: list[int]) -> dict[str, Any]:
    """For sequences whose queries end at these rows."""
    return {
        "atten_mask": causal_mask(),
        "sparse_mode": _CAUSAL,
        "input_layout": "TND",
        "actual_seq_lengths": ends,
        "actual_seq_lengths_kv": lengths,
    }


def paged_options(queries: Tensor, kv_heads: int, ends: list[int], lengths: list[int], pages: Tensor) -> dict[str, Any]:
    heads = {"num_heads": queries.shape[1], "num_key_value_heads": kv_heads}
    return causal_options(ends, lengths) | heads | {"block_table": pages, "block_size": PAGE_SIZE}


class GroupedAttention(Attention[Tensor]):
    """Heads narrower than the op's are padded with zeros, which changes no score."""

    def __init__(self, choices: OpChoices, steps: AscendSteps, cache: KvCache, heads: int, scale: float) -> None:
        kv_heads, head_dim, op_dim = cache.layout.heads, cache.layout.key_dim, ASCEND.min_head_dim
        self._steps, self._kv_heads, self._head_dim, self._scale = steps, kv_heads, head_dim, scale
        self._keys, self._values = cache.memory
        self._padded_dim = max(head_dim, op_dim)
        causal_mask()  # it is uploaded now, since nothing may be under capture
        has_op_width = head_dim <= op_dim or (head_dim == _WIDE_HEAD_DIM and _takes_wide_heads(choices))
        fits = has_op_width and heads <= min(256, 64 * kv_heads)
        self._is_fused = choices.uses_fused("attention", fits, f"{heads} heads of {head_dim} on {kv_heads} KV heads")
        choices.can_capture &= self._is_fused
        if head_dim < op_dim:
            choices.note_slow_route(f"attention heads padded from {head_dim} to {op_dim}, in the KV cache too")

    def store(self, keys: Tensor, values: Tensor, step: Step[Tensor]) -> None:
        store(self._keys, step.slots, self._by_head(keys))
        store(self._values, step.slots, self._by_head(values))

    def attend(self, queries: Tensor, step: Step[Tensor]) -> Tensor:
        queries = self._by_head(queries)
        sums = self._fused(queries, step) if self._is_fused else self._unfused(queries, step)
        return sums[..., : self._head_dim].contiguous().flatten(1)

    def _by_head(self, x: Tensor) -> Tensor:
        x = x.view(len(x), -1, self._head_dim)
        return pad(x, (0, self._padded_dim - self._head_dim)) if self._padded_dim > self._head_dim else x

    def _fused(self, queries: Tensor, step: Step[Tensor]) -> Tensor:
        ends, lengths = step.on_host.query_starts[1:].tolist(), step.on_host.lengths.tolist()
        options = paged_options(queries, self._kv_heads, ends, lengths, step.pages)
        return self._steps.attend(queries, self._keys, self._values, **options, scale=self._scale)

    def _unfused(self, queries: Tensor, step: Step[Tensor]) -> Tensor:
        pieces = []
        for prompt in prompts(step):
            cached = prompt.context(step, [self._keys, self._values])
            keys, values = (each.view(len(each), -1, self._padded_dim) for each in cached)
            pieces.append(unfused_attention(queries[prompt.rows], keys, values, self._scale))
        return torch.cat(pieces)


class UnfusedLatentAttention(Attention[Tensor]):
    """Attention over a latent cache, for the sizes that latent.py does not take."""

    def __init__(self, choices: OpChoices, cache: KvCache, heads: int, scale: float) -> None:
        choices.can_capture = False
        self._heads, self._scale = heads, scale
        self._latents, self._ropes = cache.memory

    def store(self, keys: Tensor, values: Tensor, step: Step[Tensor]) -> None:
        latent_dim = self._latents.shape[-1]
        store(self._latents, step.slots, keys[:, :latent_dim])
        store(self._ropes, step.slots, keys[:, latent_dim:])

    def attend(self, queries: Tensor, step: Step[Tensor]) -> Tensor:
        queries, pieces = queries.view(len(queries), self._heads, -1), []
        for prompt in prompts(step):
            latents, ropes = prompt.context(step, [self._latents, self._ropes])
            cached_keys = torch.cat([latents, ropes], -1)
            pieces.append(unfused_attention(queries[prompt.rows], cached_keys[:, None], latents[:, None], self._scale))
        return torch.cat(pieces).flatten(1)
