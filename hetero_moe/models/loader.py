"""One layer's view of the checkpoint and the device."""

from collections.abc import Callable
from typing import Generic

from hetero_moe.checkpoints.checkpoint import Checkpoint
from hetero_moe.devices.interface import Device, Norm, T
from hetero_moe.weights.weight import Weight


class Loader(Generic[T]):
    def __init__(self, device: Device[T], checkpoint: Checkpoint, layer: int) -> None:
        self.device, self.checkpoint, self.config, self.layer = device, checkpoint, checkpoint.config, layer

    def __contains__(self, name: str) -> bool:
        return self.get(name) is not None

    def __getitem__(self, name: str) -> Weight:
        return self.checkpoint.weights[f"blk.{self.layer}.{name}"]

    def get(self, name: str) -> Weight | None:
        return self.checkpoint.weights.get(f"blk.{self.layer}.{name}")

    def linear(self, name: str) -> Callable[[T], T]:
        return self.device.load_linear(self[name])

    def norm(self, name: str, epsilon: float | None = None) -> Norm[T]:
        return self.device.load_norm(self[name], epsilon or self.config.rms_norm_eps)


def unchanged(x: T) -> T:
    return x
