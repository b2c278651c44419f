"""The ops that have a Triton kernel of their own."""

from collections.abc import Callable, Sequence

from torch import Tensor

from hetero_moe.devices.caches import KvCache, StateCache
from hetero_moe.devices.card.ops import CardOps
from hetero_moe.devices.cuda import rowwise, streams
from hetero_moe.devices.cuda.attention import PagedAttention, store
from hetero_moe.devices.cuda.indexer import FusedIndexer
from hetero_moe.devices.cuda.latent import LatentAttention
from hetero_moe.devices.cuda.recurrent import FusedCausalConv, FusedDeltaRule
from hetero_moe.devices.cuda.routing import FusedRouter
from hetero_moe.devices.ops import Attention, DeltaHeads, Indexer, LatentCore, LatentWeights, Norm, Routing
from hetero_moe.devices.step import Step
from hetero_moe.weights.tensor import Floats
from hetero_moe.weights.weight import Weight


class CudaOps(CardOps):
    def load_norm(self, weight: Weight, epsilon: float, readers: Sequence[Weight] = ()) -> Norm[Tensor]:
        return rowwise.RmsNorm(weight, epsilon, self._linears.input_form(readers))

    def load_routing(self, rule: Routing, bias: Weight | None) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
        return FusedRouter(rule, bias)

    def load_fused_latent_attention(self, cache: KvCache, weights: LatentWeights, scale: float) -> LatentCore[Tensor]:
        return LatentAttention(self._choices.dtype, cache, weights, scale)

    def load_attention(self, cache: KvCache, heads: int, scale: float) -> Attention[Tensor]:
        return PagedAttention(cache, heads, scale)

    def load_indexer(self, cache: KvCache, heads: int, budget: int, expands: bool = False) -> Indexer[Tensor]:
        return FusedIndexer(store, cache, heads, budget, expands)

    def load_causal_conv(self, cache: StateCache, taps: Floats) -> Callable[[Tensor, Step[Tensor]], Tensor]:
        return FusedCausalConv(self._step_parts, cache, taps)

    def load_delta_rule(
        self, cache: StateCache, heads: DeltaHeads, rates: Floats, biases: Floats
    ) -> Callable[[Tensor, Tensor, Tensor, Step[Tensor]], Tensor]:
        return FusedDeltaRule(self._step_parts, cache, heads, rates, biases)

    def rotate(self, x: Tensor, angles: Tensor, head_dim: int, interleaved: bool = False) -> Tensor:
        return rowwise.rotate(x.view(len(x), -1, head_dim), angles, interleaved).flatten(1)

    def sinkhorn(self, logits: Tensor, rounds: int, epsilon: float) -> Tensor:
        return streams.sinkhorn(logits, rounds, epsilon)
