"""Experts beside a card. It holds some layers whole, keeps the hot experts of the rest, and streams for long steps."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from hetero_moe import _kernels
from hetero_moe.devices.card.bank import BankedExperts
from hetero_moe.devices.card.device import CardDevice
from hetero_moe.devices.card.runtime import runtime
from hetero_moe.devices.ops import Experts, Swiglu
from hetero_moe.experts.cache import ExpertCache
from hetero_moe.experts.host import HostExperts
from hetero_moe.experts.hot_set import HotSet
from hetero_moe.experts.streaming import Streamer, measure_crossover
from hetero_moe.weights.weight import Weight


@dataclass(frozen=True)
class HostLayer(Experts[Tensor]):
    native: _kernels.ExpertLayer
    active_experts: int
    on_cpu: Experts[Tensor]
    hot: BankedExperts | None
    streamer: Streamer

    def submit(self, x: Tensor, ids: Tensor, weights: Tensor) -> Callable[[], Tensor]:
        if self.streamer.takes(len(x)):
            total = self.streamer.run(self.native, x, ids, weights)
            return lambda: total
        wait_for_cpu = self.on_cpu.submit(x, ids, weights)
        if not self.hot:
            return wait_for_cpu
        hot_sum = self.hot.submit(x, ids, weights)  # the card computes these while the CPU does the rest
        return lambda: hot_sum() + wait_for_cpu()


class OffloadedExperts(HostExperts[Tensor]):
    device: CardDevice

    def __init__(self, device: CardDevice, cache: ExpertCache | None, hot_experts: int) -> None:
        """The card keeps `hot_experts` of each host layer's experts too."""
        super().__init__(device, cache)
        self.streamer = Streamer(device)
        self.hot_set: HotSet | None = None  # from the first step on, when all layers are known
        self._hot_experts = hot_experts
        self._host_layers: list[HostLayer] = []

    def load(self, gate: Weight, up: Weight, down: Weight, activation: Swiglu) -> Experts[Tensor]:
        if not gate.on_host:
            return self.device.load_experts(gate, up, down, activation)
        layer, hot = self.load_layer([gate, up, down], activation), None
        if self._hot_experts:
            first = list(range(self._hot_experts))  # any will do until tokens come
            hot = BankedExperts(self.device.new_bank(layer, len(first)), gate.main.shape[0], first)
            self.device.ring.send(layer, first, hot.bank)
            layer.leave_out(first)
        assert gate.param.active_experts
        on_cpu = self.device.host_experts(layer)
        self._host_layers.append(HostLayer(layer, gate.param.active_experts, on_cpu, hot, self.streamer))
        return self._host_layers[-1]

    def between_steps(self) -> None:
        """Swaps hot experts, when the routing calls for it."""
        if not self._hot_experts or not self._host_layers:
            return
        first = self._host_layers[0]
        uses = first.native.uses()
        self.hot_set = self.hot_set or HotSet(len(self.layers), len(uses), self._hot_experts, first.active_experts)
        if not self.hot_set.is_due(sum(uses)):
            return
        runtime().enter()
        swaps = self.hot_set.update(np.array([layer.uses() for layer in self.layers]))
        for index in {swap.layer for swap in swaps}:
            layer, resident = self._host_layers[index], self.hot_set.resident[index].tolist()
            assert layer.hot
            for swap in (swap for swap in swaps if swap.layer == index):
                self.device.ring.send(layer.native, [swap.expert], layer.hot.bank, swap.slot)
            layer.hot.assign(resident)
            layer.native.leave_out(resident)

    def choose_streaming(self, usual_tokens: int, most_tokens: int) -> int | None:
        if not self._host_layers:
            return None
        layer = self._host_layers[len(self._host_layers) // 2]
        least = measure_crossover(self.streamer, layer.native, layer.active_experts, usual_tokens, most_tokens)
        self.stream_from(least)
        if least is None:
            self.streamer.free_banks()
        return least

    def stream_from(self, tokens: int | None) -> None:
        self.streamer.least_tokens = tokens
