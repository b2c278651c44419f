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
from hetero_moe.devices.caches import KvCache, KvLayout
from hetero_moe.devices.card.choices import OpChoices
from hetero_moe.devices.card.gathered import gathered_attention, joined, log_sum_exp
from hetero_moe.devices.card.latent import PIECE_BYTES
from hetero_moe.devices.card.pooling import slots_and_rows
from hetero_moe.devices.card.runtime import upload, zeros
from hetero_moe.devices.card.sequences import prompts
from hetero_moe.devices.ops import Attended, Attention
from hetero_moe.devices.step import PAGE_SIZE, Step

_CAUSAL = 3  # the op's sparse mode in which the last query sees the last key
_BAND = 4  # likewise, but a query sees only `pre_tokens` keys before its own
_WIDE_HEAD_DIM = 256


def cache_widths(layout: KvLayout) -> list[int]:
    """The op takes a latent and its RoPE key as two tensors. Other caches are keys and values, with padded heads."""
    if layout.is_latent or not layout.value_dim:
        return [layout.value_dim, layout.heads * layout.key_dim - layout.value_dim]
    return [layout.heads * max(dim, ASCEND.min_head_dim) for dim in (layout.key_dim, layout.value_dim)]


@functools.cache
def causal_mask() -> Tensor:
    """The op wants this one for every length."""
    return upload(np.triu(np.ones((2048, 2048), np.int8), 1))


def store(cache: Tensor, slots: Tensor, rows: Tensor) -> None:
    rows = rows.contiguous().view(len(slots), -1)
    torch_npu.npu_scatter_nd_update_(cache.view(-1, cache.shape[-1]), slots.view(-1, 1), rows)


def unfused_attention(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Attended[Tensor]:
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
        pieces.append(
            Attended(sums.view(heads, len(piece), -1).transpose(0, 1).to(queries.dtype), log_sum_exp(scores).T)
        )
    return joined(pieces)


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


class UnfusedAttention(Attention[Tensor]):
    """In plain torch. It takes a latent cache of sizes that latent.py does not, and is the base of the fused form."""

    def __init__(self, choices: OpChoices, cache: KvCache, heads: int, scale: float) -> None:
        self._cache, self._heads, self._scale = cache, heads, scale
        self._is_gathered = cache.layout.is_sparse or cache.layout.window > 0 or cache.layout.group > 1
        self._is_fused = self._chooses_fused(choices)
        choices.can_capture &= self._is_fused or self._is_gathered

    def _chooses_fused(self, choices: OpChoices) -> bool:
        if self._is_gathered:
            choices.note_slow_route("unfused torch ops for attention over a window, or chosen or pooled keys")
        return False

    def store(self, keys: Tensor, values: Tensor, step: Step[Tensor]) -> None:
        tensors, (slots, keys) = self._cache.memory, slots_and_rows(self._cache.layout.group, step, keys)
        for tensor, part in zip(tensors, torch.split(keys, [each.shape[-1] for each in tensors], -1), strict=True):
            store(tensor, slots, part)

    def attend(self, queries: Tensor, step: Step[Tensor], chosen: Tensor | None = None) -> Tensor:
        return self.attend_in_part(queries, step, chosen).values

    def attend_in_part(self, queries: Tensor, step: Step[Tensor], chosen: Tensor | None = None) -> Attended[Tensor]:
        values, logs = self._unfused(queries.view(len(queries), self._heads, -1), step, chosen)
        return Attended(values.contiguous().flatten(1), logs)

    def _unfused(self, queries: Tensor, step: Step[Tensor], chosen: Tensor | None) -> Attended[Tensor]:
        layout, pieces = self._cache.layout, []
        if self._is_gathered:
            return gathered_attention(self._cache, queries, step, chosen, self._scale)
        for prompt in prompts(step):
            parts = [each.view(len(each), layout.heads, -1) for each in prompt.context(step, self._cache.memory)]
            keys, values = (torch.cat(parts, -1), parts[0]) if layout.is_latent else parts
            pieces.append(unfused_attention(queries[prompt.rows], keys, values, self._scale))
        return joined(pieces)


class GroupedAttention(UnfusedAttention):
    """Heads narrower than the op's are padded with zeros, which changes no score."""

    def __init__(self, choices: OpChoices, steps: AscendSteps, cache: KvCache, heads: int, scale: float) -> None:
        super().__init__(choices, cache, heads, scale)
        head_dim, op_dim = cache.layout.key_dim, ASCEND.min_head_dim
        self._steps, self._head_dim, self._padded_dim = steps, head_dim, max(head_dim, op_dim)
        causal_mask()  # it is uploaded now, since nothing may be under capture
        if head_dim < op_dim:
            choices.note_slow_route(f"attention heads padded from {head_dim} to {op_dim}, in the KV cache too")

    def _chooses_fused(self, choices: OpChoices) -> bool:
        layout, heads = self._cache.layout, self._heads
        if layout.is_sparse:  # the vendor's sparse op is only for MLA
            return super()._chooses_fused(choices)
        is_wide = layout.key_dim == _WIDE_HEAD_DIM and not layout.window
        has_op_width = layout.key_dim <= ASCEND.min_head_dim or (is_wide and _takes_wide_heads(choices))
        fits = has_op_width and heads <= min(256, 64 * layout.heads)
        return choices.uses_fused("attention", fits, f"{heads} heads of {layout.key_dim} on {layout.heads} KV heads")

    def store(self, keys: Tensor, values: Tensor, step: Step[Tensor]) -> None:
        for tensor, rows in zip(self._cache.memory, (keys, values), strict=True):
            store(tensor, step.slots, self._by_head(rows))

    def attend(self, queries: Tensor, step: Step[Tensor], chosen: Tensor | None = None) -> Tensor:
        return self._attend(queries, step, chosen).values

    def attend_in_part(self, queries: Tensor, step: Step[Tensor], chosen: Tensor | None = None) -> Attended[Tensor]:
        values, logs = self._attend(queries, step, chosen, softmax_lse_flag=True)
        return Attended(values, logs.view(len(queries), self._heads))

    def _attend(self, queries: Tensor, step: Step[Tensor], chosen: Tensor | None, **options: Any) -> Attended[Tensor]:
        queries = self._by_head(queries)
        sums, logs = self._fused(queries, step, options) if self._is_fused else self._unfused(queries, step, chosen)
        return Attended(sums[..., : self._head_dim].contiguous().flatten(1), logs)

    def _by_head(self, x: Tensor) -> Tensor:
        x = x.view(len(x), -1, self._head_dim)
        return pad(x, (0, self._padded_dim - self._head_dim)) if self._padded_dim > self._head_dim else x

    def _fused(self, queries: Tensor, step: Step[Tensor], options: dict[str, Any]) -> list[Tensor]:
        layout, host = self._cache.layout, step.on_host
        options |= paged_options(
            queries, layout.heads, host.query_starts[1:].tolist(), host.lengths.tolist(), step.pages
        )
        if layout.window:
            options |= {"sparse_mode": _BAND, "pre_tokens": layout.window - 1, "next_tokens": 0}
        return self._steps.attend(
            queries, *self._cache.memory, is_windowed=step.is_windowed, scale=self._scale, **options
        )
