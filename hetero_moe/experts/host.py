"""The routed experts in host memory."""

from collections.abc import Callable, Sequence
from typing import Generic

from hetero_moe import _kernels
from hetero_moe.devices.cpu.tiles import Matrices, expert_layer
from hetero_moe.devices.device import Device
from hetero_moe.devices.ops import Experts, Swiglu
from hetero_moe.devices.step import T
from hetero_moe.experts.cache import ExpertCache
from hetero_moe.weights.weight import Weight


class HostExperts(Generic[T]):
    """The experts that the CPU computes for a device. offload.py adds a card's help."""

    def __init__(self, device: Device[T], cache: ExpertCache | None = None) -> None:
        self.device, self.cache = device, cache
        self.layers: list[_kernels.ExpertLayer] = []
        # It is told the share of a streamed step that is done, and may raise AbandonedStepError.
        self.on_streamed_layer: Callable[[float], None] = lambda share_done: None
        self._matrices = Matrices(device.context)

    def load(self, gate: Weight, up: Weight, down: Weight, activation: Swiglu) -> Experts[T]:
        return self.device.host_experts(self.load_layer([gate, up, down], activation))

    def load_layer(self, weights: Sequence[Weight], activation: Swiglu) -> _kernels.ExpertLayer:
        matrices = self.cache.load(weights) if self.cache else [self._matrices.load(each) for each in weights]
        self.layers.append(expert_layer(matrices, weights, activation))
        return self.layers[-1]

    def finish_loading(self) -> None:
        """Call it once all layers have been loaded, before any step."""

    def between_steps(self) -> None:
        """Upkeep that may change what graphs read, but not where they read it."""

    def choose_streaming(self, usual_tokens: int, most_tokens: int) -> int | None:
        """After loading: measures from how many tokens a step gains by sending the experts to a card, against steps of
        `usual_tokens` without, and streams such steps from now on. None if no step of up to `most_tokens` gains.
        It raises DeviceError if the card's results are wrong."""
        return None

    def stream_from(self, tokens: int | None) -> None:
        """Streams the steps of at least so many tokens from now on, if there is a card. None is for no step."""
