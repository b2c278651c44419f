"""The sizes that go with reading experts from the disk. The plan counts them, and the store follows them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hetero_moe.weights.params import Role
from hetero_moe.weights.weight import Weight, by_layer

_READING_BYTES = 64 << 20  # under way at once, which is enough to keep a disk busy
_PASSING_BYTES = 32 << 20


def kind_of(stacks: Sequence[Weight]) -> object:
    """Layers of one kind can share slots. `stacks` are a layer's gate, up and down."""
    return tuple((weight.main.type, weight.main.shape[1:], "bias" in weight.tensors) for weight in stacks)


def expert_bytes(stacks: Sequence[Weight]) -> int:
    return sum(weight.main.nbytes for weight in stacks) // stacks[0].main.shape[0]


def read_buffers(largest_expert_bytes: int) -> int:
    return min(max(4, _READING_BYTES // largest_expert_bytes), 32)


def passing_slots(one_expert_bytes: int) -> int:
    """For the experts that a step needs and that the policy does not keep. A long prompt's go through these, and so
    leave the pool as decode needs it."""
    return min(max(2, _PASSING_BYTES // one_expert_bytes), 8)


class HostExperts(NamedTuple):
    """The bytes of the CPU's experts."""

    all: int = 0  # without their scales and biases, which are always in memory
    of_token: int = 0  # the least that is worth holding
    working: int = 0  # the buffers of the steps' reads and of the background's, and the passing slots

    @classmethod
    def of(cls, on_host: Iterable[Weight]) -> "HostExperts":
        """A rehearsal's layers share their weights, so there is nothing to read."""
        layers = by_layer(weight for weight in on_host if weight.param.role is Role.EXPERTS and not weight.copy_of)
        sizes = [expert_bytes(stacks) for stacks in layers.values()]
        if not sizes:
            return cls()
        by_kind = dict(zip(map(kind_of, layers.values()), sizes, strict=True))
        passing = sum(size * passing_slots(size) for size in by_kind.values())
        params = [stacks[0].param for stacks in layers.values()]
        return cls(
            all=sum(size * param.shape[0] for size, param in zip(sizes, params, strict=True)),
            of_token=sum(
                int(size * param.shape[0] * param.used_share) for size, param in zip(sizes, params, strict=True)
            ),
            working=passing + 2 * max(sizes) * read_buffers(max(sizes)),
        )
