"""Experts beside a card. It holds some layers whole, keeps the hot experts of the rest, and streams for long steps."""

from collections.abc import Callable

from torch import Tensor

from hetero_moe.devices.card.bank import kind_of
from hetero_moe.devices.card.device import CardDevice
from hetero_moe.devices.ops import Experts, Swiglu
from hetero_moe.experts.cache import ExpertCache
from hetero_moe.experts.host import HostExperts
from hetero_moe.experts.hot import HotExperts
from hetero_moe.experts.streaming import Streamer, check_streaming, measure_crossover
from hetero_moe.weights.weight import Weight


class OffloadedExperts(HostExperts[Tensor]):
    device: CardDevice

    def __init__(self, device: CardDevice, cache: ExpertCache | None, hot_experts: int) -> None:
        """The card keeps `hot_experts` for each host layer, wherever they are used most."""
        super().__init__(device, cache)
        self.streamer = Streamer(device)
        self.hot: HotExperts | None = None
        self._hot_experts = hot_experts
        self._active_experts = 0  # that a token chooses in a layer

    def load(self, gate: Weight, up: Weight, down: Weight, activation: Swiglu) -> Experts[Tensor]:
        if not gate.on_host:
            return self.device.load_experts(gate, up, down, activation)
        self._active_experts = gate.param.active_experts or 0
        on_cpu = super().load(gate, up, down, activation)
        return _HostLayer(self, len(self.layers) - 1, on_cpu)

    def finish_loading(self) -> None:
        if self._hot_experts and self.layers:
            self.hot = HotExperts(self.device, self.layers, self._hot_experts, self._active_experts)

    def between_steps(self) -> None:
        if self.hot:
            self.hot.follow_routing()

    def choose_streaming(self, usual_tokens: int, most_tokens: int) -> int | None:
        if not self.layers:
            return None
        try:
            for layer in {kind_of(each): each for each in self.layers}.values():
                check_streaming(self.streamer, layer, self._active_experts)
            middle = self.layers[len(self.layers) // 2]
            self.stream_from(measure_crossover(self.streamer, middle, self._active_experts, usual_tokens, most_tokens))
        finally:
            if self.streamer.least_tokens is None:
                self.streamer.free_banks()
        return self.streamer.least_tokens

    def stream_from(self, tokens: int | None) -> None:
        self.streamer.least_tokens = tokens


class _HostLayer(Experts[Tensor]):
    def __init__(self, owner: OffloadedExperts, index: int, on_cpu: Experts[Tensor]) -> None:
        self._owner, self._index, self._on_cpu = owner, index, on_cpu

    def submit(self, x: Tensor, ids: Tensor, weights: Tensor) -> Callable[[], Tensor]:
        owner = self._owner
        if owner.streamer.takes(len(x)):
            owner.on_streamed_layer(self._index / len(owner.layers))
            total = owner.streamer.run(owner.layers[self._index], x, ids, weights)
            return lambda: total
        wait_for_cpu = self._on_cpu.submit(x, ids, weights)
        if not owner.hot:
            return wait_for_cpu
        hot_sum = owner.hot.of_layer[self._index].submit(x, ids, weights)
        return lambda: hot_sum() + wait_for_cpu()
