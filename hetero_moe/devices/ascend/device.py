"""The Ascend A2 device: the interface's calls that have a vendor op."""

from collections.abc import Callable

import torch
import torch_npu
from torch import Tensor

from hetero_moe import _kernels
from hetero_moe.devices.ascend import rowwise
from hetero_moe.devices.ascend.attention import GroupedAttention, LatentAttention
from hetero_moe.devices.ascend.experts import AscendBank, CardExperts
from hetero_moe.devices.ascend.linear import AscendLinears
from hetero_moe.devices.ascend.routing import FusedRouter
from hetero_moe.devices.ascend.runtime import AscendRuntime
from hetero_moe.devices.ascend.steps import AscendSteps
from hetero_moe.devices.card.device import CardDevice
from hetero_moe.devices.card.runtime import start_runtime
from hetero_moe.devices.interface import Experts, Latent, Norm, Routing, Step
from hetero_moe.devices.options import DeviceOptions
from hetero_moe.weights.weight import Weight


class AscendDevice(CardDevice):
    backend = "hccl"
    limits_step_pages = True  # as the attention op documents
    _steps: AscendSteps

    def __init__(self, context: _kernels.Context, options: DeviceOptions) -> None:
        start_runtime(AscendRuntime, options.parallel.card)
        super().__init__(context, options, AscendBank)
        self._steps, self._linears = AscendSteps(self._handoff, self._settings.dtype), AscendLinears(self._settings)

    @property
    def _software(self) -> str:
        return f"torch_npu {torch_npu.__version__}"

    def describe(self) -> str:
        return self._describe("npu")

    def load_norm(self, weight: Weight, epsilon: float) -> Norm[Tensor]:
        return rowwise.RmsNorm(self._settings, weight, epsilon)

    def load_routing(self, rule: Routing, bias: Weight | None) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
        return FusedRouter(self._settings, rule, bias)

    def _load_experts(self, gate: Weight, up: Weight, down: Weight) -> Experts[Tensor]:
        return CardExperts(self._settings, gate, up, down)

    def new_attention(
        self, pages: int, heads: int, kv_heads: int, head_dim: int, scale: float
    ) -> Callable[[Tensor, Tensor, Tensor, Step[Tensor]], Tensor]:
        return GroupedAttention(self._settings, self._steps, pages, heads, kv_heads, head_dim, scale)

    def new_latent_attention(
        self, pages: int, layer: Latent, scale: float
    ) -> Callable[[Tensor, Tensor, Tensor, Step[Tensor]], Tensor]:
        return LatentAttention(self._settings, self._steps, pages, layer, scale)

    def rotary(self, x: Tensor, angles: Tensor, head_dim: int) -> Tensor:
        return rowwise.rotate(self._settings, x.view(len(x), -1, head_dim), angles).flatten(1)

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        return rowwise.swiglu(self._settings, torch.cat([gate, up], -1))
