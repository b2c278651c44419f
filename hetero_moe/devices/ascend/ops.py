"""The ops that have a vendor's kernel on Ascend."""

from collections.abc import Callable, Sequence

from torch import Tensor

from hetero_moe.devices.ascend import latent, norms, rowwise, sparse
from hetero_moe.devices.ascend.attention import GroupedAttention, UnfusedAttention, store
from hetero_moe.devices.ascend.linear import AscendLinears
from hetero_moe.devices.ascend.routing import FusedRouter
from hetero_moe.devices.ascend.steps import AscendSteps
from hetero_moe.devices.caches import KvCache
from hetero_moe.devices.card.choices import OpChoices
from hetero_moe.devices.card.handoff import Handoff
from hetero_moe.devices.card.linear import Form
from hetero_moe.devices.card.ops import CardOps
from hetero_moe.devices.ops import Attention, Indexer, LatentCore, LatentWeights, Norm, Routing
from hetero_moe.weights.weight import Weight


class AscendOps(CardOps):
    def __init__(self, choices: OpChoices, handoff: Handoff, steps: AscendSteps) -> None:
        super().__init__(choices, handoff, AscendLinears(choices), store)
        self._steps = steps

    def load_norm(self, weight: Weight, epsilon: float, readers: Sequence[Weight] = ()) -> Norm[Tensor]:
        return norms.load_norm(self._choices, weight, epsilon, self._linears.input_form(readers))

    def load_routing(self, rule: Routing, bias: Weight | None) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
        return FusedRouter(self._choices, rule, bias)

    def load_attention(self, cache: KvCache, heads: int, scale: float) -> Attention[Tensor]:
        if cache.layout.is_latent:
            return UnfusedAttention(self._choices, cache, heads, scale)
        return GroupedAttention(self._choices, self._steps, cache, heads, scale)

    def load_indexer(self, cache: KvCache, heads: int, budget: int, expands: bool = False) -> Indexer[Tensor]:
        return sparse.load_indexer(self._choices, cache, heads, budget, expands)

    def load_fused_latent_attention(
        self, cache: KvCache, weights: LatentWeights, scale: float
    ) -> LatentCore[Tensor] | None:
        if not latent.fits(self._choices, cache, weights):
            return None
        return latent.FusedLatentAttention(self._choices, self._steps, cache, weights, scale)

    def rotate(self, x: Tensor, angles: Tensor, head_dim: int, interleaved: bool = False) -> Tensor:
        return rowwise.rotate(self._choices, x.view(len(x), -1, head_dim), angles, interleaved).flatten(1)

    def _load_activation(self, width: int, wanted: Form) -> Callable[[Tensor], Tensor]:
        return rowwise.load_swiglu(self._choices, width, wanted)
