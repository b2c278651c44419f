"""Putting one rank's share of a model on its device."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic

from hetero_moe.cache.memory import CacheMemory, CacheSizes
from hetero_moe.checkpoints.checkpoint import Checkpoint
from hetero_moe.devices.device import Device, TensorGroup
from hetero_moe.devices.ops import SingleRank
from hetero_moe.devices.step import PAGE_SIZE, T, pages_for
from hetero_moe.experts.store import ExpertStore
from hetero_moe.models.decoder import Decoder
from hetero_moe.models.loader import Loader
from hetero_moe.progress import Progress
from hetero_moe.weights.weight import Weight


@dataclass(frozen=True)
class LoadedModel(Generic[T]):
    device: Device[T]
    decoder: Decoder[T]
    memory: CacheMemory
    experts: ExpertStore[T]
    max_model_len: int


def new_loader(
    experts: ExpertStore[T],
    memory: CacheMemory,
    weights: Mapping[str, Weight],
    max_model_len: int,
    group: TensorGroup | None = None,
) -> Loader[T]:
    device = experts.device
    collectives = device.collectives(group) if group and group.tensor_size > 1 else SingleRank()
    positions = pages_for(max_model_len) * PAGE_SIZE
    return Loader(
        device.ops, collectives, weights, memory.allocate_pages, memory.allocate_states, experts.load, positions
    )


def load_model(
    experts: ExpertStore[T],
    checkpoint: Checkpoint,
    sizes: CacheSizes,
    max_model_len: int,
    group: TensorGroup | None = None,
    progress: Progress | None = None,
) -> LoadedModel[T]:
    """Loads it onto the device that `experts` belongs to."""
    memory = CacheMemory(experts.device, sizes, checkpoint.spec.kv_cache_bits)
    loader = new_loader(experts, memory, checkpoint.weights, max_model_len, group)

    def report(done: int, total: int) -> None:
        """The decoder counts the experts too, which may be read only after the start."""
        if progress and (awaited := total - experts.memory.deferred_bytes) > 0:
            progress(done * awaited // total, awaited)

    decoder = Decoder(checkpoint.spec, loader, report)
    experts.start()
    return LoadedModel(experts.device, decoder, memory, experts, max_model_len)
