"""A GPU's ops: the fused ones that both cards have, and MLA."""

from torch import Tensor

from hetero_moe.devices.caches import KvCache
from hetero_moe.devices.card.checks import CheckedOps
from hetero_moe.devices.cuda.latent import LatentAttention
from hetero_moe.devices.fused.ops import FusedOps
from hetero_moe.devices.ops import LatentCore, LatentWeights


class CudaOps(CheckedOps, FusedOps):
    def load_fused_latent_attention(
        self, cache: KvCache, weights: LatentWeights, scale: float
    ) -> LatentCore[Tensor] | None:
        # It runs on the attention kernel, and this has that checked at its sizes.
        heads = weights.key_up.main.shape[0]
        self.load_attention(cache, heads, scale)
        needed = "sparse-attention" if cache.layout.is_sparse else "attention", "latent-cache"
        if not all(map(self._choices.uses_fused, needed)):
            return None
        return LatentAttention(self._choices.dtype, cache, weights, scale)
