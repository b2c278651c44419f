"""Multi-head latent attention on the vendor's fused ops. models/layers/mla.py has the arithmetic that it stands for.

Decode takes the absorbed form, which reads only latents. Prefill expands them into keys and values, which is a third of
the arithmetic.
"""

import numpy as np
import torch
import torch_npu
from torch import Tensor
from torch.nn.functional import linear, pad

from hetero_moe.devices.ascend.attention import CAUSAL, PIECE_BYTES, causal_mask, contexts, store, unfused_attention
from hetero_moe.devices.ascend.rowwise import RmsNorm, rotate
from hetero_moe.devices.ascend.steps import AscendSteps
from hetero_moe.devices.card.choices import OpChoices
from hetero_moe.devices.card.linear import floats_of
from hetero_moe.devices.card.runtime import upload, upload_bias
from hetero_moe.devices.ops import PAGE_SIZE, KvCache, LatentCore, LatentWeights, Step

# The sizes that the attention op takes.
_LATENT_DIM, _ROPE_DIM, _MAX_HEADS = 512, 64, 128
_EXPANDED_DIMS = (128, 128)  # of a head's no-RoPE part and its value


def fits(choices: OpChoices, cache: KvCache, weights: LatentWeights) -> bool:
    heads, latent_dim, _ = weights.key_up.main.shape
    rope_dim = cache.layout.key_dim - latent_dim
    has_op_sizes = (latent_dim, rope_dim) == (_LATENT_DIM, _ROPE_DIM) and heads <= _MAX_HEADS
    return choices.uses_fused("attention", has_op_sizes, f"{heads} MLA heads on a latent of {latent_dim} + {rope_dim}")


class FusedLatentAttention(LatentCore[Tensor]):
    def __init__(
        self, choices: OpChoices, steps: AscendSteps, cache: KvCache, weights: LatentWeights, scale: float
    ) -> None:
        self._choices, self._steps, self._scale, self._interleaved = choices, steps, scale, weights.interleaved
        self._latents, self._ropes = cache.memory
        self._norm, self._mask = RmsNorm(choices, weights.norm, weights.epsilon), causal_mask()
        self._key_up = upload(floats_of(weights.key_up, choices.dtype).transpose(1, 2))  # [heads, no-RoPE, latent]
        self._value_up = upload(floats_of(weights.value_up, choices.dtype))  # [heads, value, latent]
        self._value_bias = upload_bias(weights.value_up.bias(), choices.dtype)
        dims = self._key_up.shape[1], self._value_up.shape[1]
        self._has_fused_prefill = choices.uses_fused("MLA's prefill", dims == _EXPANDED_DIMS, f"heads of {dims}")
        is_usual = weights.interleaved and self._norm.bias is None
        self._has_fused_store = choices.uses_fused("latent-cache", is_usual, "the latent's RoPE order or norm bias")

    def attend(self, queries: Tensor, angles: Tensor, step: Step[Tensor]) -> Tensor:
        heads, nope_dim, _ = self._key_up.shape
        queries = queries.view(len(queries), heads, -1)
        query_nope = queries[..., :nope_dim]
        query_rope = rotate(self._choices, queries[..., nope_dim:], angles, self._interleaved)
        # The scheduler puts decoding sequences first. Any that come later are as right in the expanded form.
        is_decoding = np.diff(step.on_host.query_starts) == 1
        decoding = int(is_decoding.cumprod().sum())
        pieces = [self._absorbed(query_nope[:decoding], query_rope[:decoding], step)] if decoding else []
        for rows, (latents, key_ropes) in contexts(step, [self._latents, self._ropes], first=decoding):
            pieces.append(self._expanded(query_nope[rows], query_rope[rows], latents, key_ropes))
        values = (torch.cat(pieces) if len(pieces) > 1 else pieces[0]).contiguous().flatten(1)
        return values if self._value_bias is None else values + self._value_bias

    def store(self, compressed: Tensor, angles: Tensor, step: Step[Tensor]) -> None:
        slots = step.slots
        if not self._has_fused_store:
            key_rope = rotate(self._choices, compressed[:, None, _LATENT_DIM:], angles, self._interleaved)
            store(self._latents, slots, self._norm(compressed[:, :_LATENT_DIM]))
            store(self._ropes, slots, key_rope)
            return
        torch_npu.npu_kv_rmsnorm_rope_cache(
            compressed.contiguous()[:, None, None],
            self._norm.gamma,
            angles[0, :, None, None],
            angles[1, :, None, None],
            slots.long(),
            self._ropes[:, :, None],
            self._latents[:, :, None],
            epsilon=self._norm.epsilon,
            cache_mode="PA",
        )

    def _absorbed(self, query_nope: Tensor, query_rope: Tensor, step: Step[Tensor]) -> Tensor:
        """For the step's first sequences, which have one token each. All are [tokens, heads, width]."""
        tokens, heads, _ = query_nope.shape
        queries = torch.bmm(query_nope.transpose(0, 1), self._key_up).transpose(0, 1).contiguous()
        op_heads = 1 << (heads - 1).bit_length()  # the op takes only powers of two
        if op_heads > heads:
            queries, query_rope = (pad(each, (0, 0, 0, op_heads - heads)) for each in (queries, query_rope))
        latents = self._latents[:, None]
        sums = self._steps.attend(
            queries[:, :, None],
            latents,
            latents,
            query_rope=query_rope[:, :, None],
            key_rope=self._ropes[:, None],
            input_layout="BNSD",
            actual_seq_lengths_kv=step.on_host.lengths[:tokens].tolist(),
            block_table=step.pages[:tokens],
            block_size=PAGE_SIZE,
            num_heads=op_heads,
            num_key_value_heads=1,
            scale=self._scale,
        )
        return torch.bmm(sums[:, :heads, 0].transpose(0, 1), self._value_up.transpose(1, 2)).transpose(0, 1)

    def _expanded(self, query_nope: Tensor, query_rope: Tensor, latents: Tensor, key_ropes: Tensor) -> Tensor:
        """For one sequence, a few heads at a time: all 128 over a long context would take gigabytes."""
        length, heads = len(latents), query_nope.shape[1]
        head_bytes = 2 * length * (query_nope.shape[2] + _ROPE_DIM + self._value_up.shape[1])
        step, pieces = max(1, PIECE_BYTES // head_bytes), []
        for first in range(0, heads, step):
            some = slice(first, first + step)
            queries = torch.cat([query_nope[:, some], query_rope[:, some]], -1)
            count = queries.shape[1]
            key_nope = linear(latents, self._key_up[some].flatten(0, 1)).view(length, count, -1)
            values = linear(latents, self._value_up[some].flatten(0, 1)).view(length, count, -1)
            keys = torch.cat([key_nope, key_ropes[:, None].expand(-1, count, -1)], -1)
            pieces.append(self._attend_expanded(queries, keys, values))
        return torch.cat(pieces, 1) if len(pieces) > 1 else pieces[0]

    def _attend_expanded(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        if not self._has_fused_prefill:
            return unfused_attention(queries, keys, values, self._scale)
        sums: Tensor = torch_npu.npu_fused_infer_attention_score(
            queries,
            keys,
            values,
            atten_mask=self._mask,
            sparse_mode=CAUSAL,
            input_layout="TND",
            actual_seq_lengths=[len(queries)],
            actual_seq_lengths_kv=[len(keys)],
            num_heads=queries.shape[1],
            num_key_value_heads=queries.shape[1],
            scale=self._scale,
        )[0]
        return sums
