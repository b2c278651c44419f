"""What a block is given: a `Loader` when it is built, and a `Batch` in each step."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, Generic, Self

from numpy.typing import NDArray

from hetero_moe.devices.caches import KvCache, KvLayout, StateCache, StateLayout
from hetero_moe.devices.ops import Collectives, Experts, Norm, Ops, Swiglu
from hetero_moe.devices.step import Step, T
from hetero_moe.models.rope import Rotary
from hetero_moe.weights.tensor import Floats
from hetero_moe.weights.weight import Weight

Lookup = Callable[[NDArray[Any]], Floats]  # from a step's `ngrams` to its `looked_up`


class Batch(Generic[T]):
    """A step, and the values that its layers share."""

    def __init__(self, step: Step[T], only_fills_caches: bool = False) -> None:
        self.step = step
        self.only_fills_caches = only_fills_caches  # nobody reads the outputs, so a mixer may stop once it has stored
        self.angles: dict[Rotary, T] = {}
        self.chosen: T | None = None  # by the latest indexer


@dataclass(frozen=True)
class Loader(Generic[T]):
    ops: Ops[T]
    collectives: Collectives[T]
    weights: Mapping[str, Weight]  # this rank's, under their names in the model
    allocate_cache: Callable[[KvLayout], KvCache]
    allocate_state: Callable[[StateLayout], StateCache]
    load_experts: Callable[[Weight, Weight, Weight, Swiglu], Experts[T]]  # from gate, up and down
    positions: int  # more than any token's position
    prefix: str = ""  # of the names in one layer
    lookups: list[Lookup] = field(default_factory=list)  # a block with a table on disk adds its own
    _rotaries: dict[Rotary, Callable[[Step[T]], T]] = field(default_factory=dict)

    def in_layer(self, layer: int) -> Self:
        return replace(self, prefix=f"blk.{layer}.")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.weights

    def __getitem__(self, name: str) -> Weight:
        return self.weights[self.prefix + name]

    def get(self, name: str) -> Weight | None:
        return self.weights.get(self.prefix + name)

    def linear(self, name: str) -> Callable[[T], T]:
        return self.ops.load_linear(self[name])

    def projections(self, *names: str) -> Callable[[T], list[T]]:
        """Linear layers that read the same input."""
        return self.ops.load_projections([self[name] for name in names])

    def norm(self, name: str, epsilon: float, readers: Iterable[str] = ()) -> Norm[T]:
        return self.ops.load_norm(self[name], epsilon, [self[each] for each in readers if each in self])

    def grouped_norm(self, name: str, width: int, epsilon: float) -> Callable[[T], T]:
        """It norms each `width` values apart. They may share their weights, or each have their own."""
        if self[name].size == width:
            return self.norm(name, epsilon)
        return self.ops.load_grouped_norm(self[name], width, epsilon)

    def angles(self, rotary: Rotary) -> Callable[[Batch[T]], T]:
        """Layers with the same rotary share its table, and its angles in each step."""
        if rotary not in self._rotaries:
            self._rotaries[rotary] = self._load_rotary(rotary)
        compute = self._rotaries[rotary]

        def of_batch(batch: Batch[T]) -> T:
            if rotary not in batch.angles:
                batch.angles[rotary] = compute(batch.step)
            return batch.angles[rotary]

        return of_batch

    def _load_rotary(self, rotary: Rotary) -> Callable[[Step[T]], T]:
        ops = self.ops
        angles_at = ops.load_rotary(rotary.frequencies(), rotary.gain(), self.positions, rotary.lag)
        masks = [ops.load_affine(mask, 0 * mask) for mask in rotary.axis_masks()] if rotary.rope.mrope_section else []

        def compute(step: Step[T]) -> T:
            if step.axes is None:
                return angles_at(step.positions)
            parts = [mask(angles_at(ops.row(step.axes, 3 * rotary.lag + axis))) for axis, mask in enumerate(masks)]
            return reduce(ops.add, parts)

        return compute
