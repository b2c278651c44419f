"""The ops that have a Triton kernel of their own."""

from torch import Tensor

from hetero_moe.devices.card.ops import CardOps
from hetero_moe.devices.cuda import rowwise
from hetero_moe.devices.cuda.attention import PagedAttention
from hetero_moe.devices.ops import Attend, KvCache, Norm
from hetero_moe.weights.weight import Weight


class CudaOps(CardOps):
    def load_norm(self, weight: Weight, epsilon: float) -> Norm[Tensor]:
        return rowwise.RmsNorm(weight, epsilon)

    def load_attention(self, cache: KvCache, heads: int, scale: float) -> Attend[Tensor]:
        return PagedAttention(cache, heads, scale)

    def rotate(self, x: Tensor, angles: Tensor, head_dim: int, interleaved: bool = False) -> Tensor:
        return rowwise.rotate(x.view(len(x), -1, head_dim), angles, interleaved).flatten(1)
