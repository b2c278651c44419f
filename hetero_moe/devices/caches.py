"""What a layer keeps between steps. A model declares the layouts, and a device allocates them in its own form."""

from dataclasses import dataclass
from typing import Any

from hetero_moe.devices.step import Step, T


@dataclass(frozen=True)
class KvLayout:
    """A paged cache with 16-bit keys and values for each token."""

    heads: int
    key_dim: int
    value_dim: int  # 0 in an indexer's cache
    is_latent: bool = False  # a value is the start of its key, and is not stored again
    is_replicated: bool = False  # all ranks of a stage hold the same
    is_sparse: bool = False  # a token reads only the rows that an indexer has chosen
    window: int = 0  # if set, a token reads only so many positions, its own included
    frees_pages: bool = False  # those that have left the window. They come from a pool of their own.
    group: int = 1  # so many tokens have one row, which `load_pooling` makes and the last of them stores

    def step_for(self, step: Step[T]) -> Step[T]:
        """The step with this cache's tables."""
        return step.windowed if self.frees_pages else step

    def token_bytes(self, min_head_dim: int = 0) -> int:
        """`min_head_dim` is the width to which a device pads narrower heads."""
        if self.is_latent or not self.value_dim:
            return -(-2 * self.heads * self.key_dim // self.group)
        return 2 * self.heads * (max(self.key_dim, min_head_dim) + max(self.value_dim, min_head_dim))


@dataclass(frozen=True)
class KvCache:
    layout: KvLayout
    memory: Any  # in the device's own form


@dataclass(frozen=True)
class StateLayout:
    """A cache of a fixed size for each sequence, in float32."""

    values: int
    draft_values: int  # that the log keeps of one draft


@dataclass(frozen=True)
class StateCache:
    layout: StateLayout
    slots: Any  # these two are in the device's own form
    logs: Any
