"""The delta rule's prefill on flash-linear-attention's kernels. Plain torch takes about 1,400 launches a layer."""

from functools import partial

import torch
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from fla.ops.kda import chunk_kda
from torch import Tensor

from hetero_moe.devices.card.recurrent import Tokens
from hetero_moe.devices.fused.recurrent import FusedDeltaRule


class ChunkedDeltaRule(FusedDeltaRule):
    def _chunked(self, tokens: Tokens, state: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Its products take 16 bits, and the state stays in float32."""
        queries, keys, values = (each.to(dtype)[None] for each in (tokens.queries, tokens.keys, tokens.values))
        if self._heads.decays_by_channel:
            rule = partial(chunk_kda, g=tokens.log_decays[None])
        else:
            rule = partial(chunk_gated_delta_rule, g=tokens.log_decays[None, ..., 0])
        betas = tokens.betas[None, ..., 0]
        outputs, states = rule(
            queries, keys, values, beta=betas, scale=1.0, initial_state=state[None], output_final_state=True
        )
        return outputs[0].flatten(1), states[0]
