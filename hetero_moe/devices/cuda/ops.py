"""A GPU's ops: the fused ones that both cards have, and MLA."""

from torch import Tensor

from hetero_moe.devices.caches import KvCache
from hetero_moe.devices.card.checks import CheckedOps
from hetero_moe.devices.cuda.latent import LatentAttention
from hetero_moe.devices.fused.ops import FusedOps
from hetero_moe.devices.ops import LatentCore, LatentWeights


class _WithLatentAttention(FusedOps):
    def load_fused_latent_attention(
        self, cache: KvCache, weights: LatentWeights, scale: float
    ) -> LatentCore[Tensor] | None:
        needed = "sparse-attention" if cache.layout.is_sparse else "attention", "latent-cache"
        if not all(map(self._choices.uses_fused, needed)):
            return None
        return LatentAttention(self._choices.dtype, cache, weights, scale)


class CudaOps(CheckedOps, _WithLatentAttention):
    pass
