"""The CUDA device: the interface's calls that have a kernel of their own."""

from collections.abc import Callable

import torch
import triton
from torch import Tensor

from hetero_moe import _kernels
from hetero_moe.devices.card.device import CardDevice
from hetero_moe.devices.card.experts import Resident
from hetero_moe.devices.card.routing import Router
from hetero_moe.devices.card.runtime import start_runtime
from hetero_moe.devices.cuda.attention import GroupedAttention, LatentAttention
from hetero_moe.devices.cuda.experts import CudaBank
from hetero_moe.devices.cuda.linear import CudaLinears
from hetero_moe.devices.cuda.rowwise import RmsNorm, rotate
from hetero_moe.devices.cuda.runtime import CudaRuntime, CudaSteps
from hetero_moe.devices.interface import Experts, Latent, Norm, Routing, Step
from hetero_moe.devices.options import DeviceOptions
from hetero_moe.experts.tiles import load_matrix
from hetero_moe.weights.weight import Weight


class CudaDevice(CardDevice):
    backend = "nccl"

    def __init__(self, context: _kernels.Context, options: DeviceOptions) -> None:
        start_runtime(CudaRuntime, options.parallel.card)
        super().__init__(context, options, CudaBank)
        self._steps, self._linears = CudaSteps(self._handoff, self._settings.dtype), CudaLinears(self._settings)

    @property
    def _software(self) -> str:
        return f"torch {torch.__version__}, Triton {triton.__version__}"

    def describe(self) -> str:
        return self._describe("cuda")

    def load_norm(self, weight: Weight, epsilon: float) -> Norm[Tensor]:
        return RmsNorm(weight, epsilon)

    def load_routing(self, rule: Routing, bias: Weight | None) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
        return Router(rule, bias)

    def _load_experts(self, gate: Weight, up: Weight, down: Weight) -> Experts[Tensor]:
        count, first = gate.main.shape[0], gate.module.first_expert
        gates, ups, downs = (load_matrix(self._cpu.context, each) for each in (gate, up, down))
        layer = _kernels.ExpertLayer(gates, ups, downs)
        self._host_experts.ring.send(layer, range(count), bank := CudaBank(self._settings, layer, count))
        return Resident(bank, gate.module.all_experts or count, range(first, first + count))

    def new_attention(
        self, pages: int, heads: int, kv_heads: int, head_dim: int, scale: float
    ) -> Callable[[Tensor, Tensor, Tensor, Step[Tensor]], Tensor]:
        return GroupedAttention(self._settings, self._steps, pages, kv_heads, head_dim, scale)

    def new_latent_attention(
        self, pages: int, layer: Latent, scale: float
    ) -> Callable[[Tensor, Tensor, Tensor, Step[Tensor]], Tensor]:
        return LatentAttention(self._settings, self._steps, pages, layer, scale)

    def rotary(self, x: Tensor, angles: Tensor, head_dim: int) -> Tensor:
        return rotate(x.view(len(x), -1, head_dim), angles).flatten(1)

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        return torch.nn.functional.silu(gate) * up
