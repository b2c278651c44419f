"""How a card holds weights. No torch here, so that a box without a card can plan for one."""

from dataclasses import dataclass

from hetero_moe.weights.params import Role
from hetero_moe.weights.weight import BLOCK_TYPES, Weight

TRANSFER_BYTES = 256 << 20  # the most experts that are sent to a card at once
LONGEST_INT8_SIDE = 65535  # of a matrix, for the int8 matmul


@dataclass(frozen=True)
class Card:
    min_head_dim: int  # narrower attention heads are padded to it
    max_model_len: int
    tile_types: tuple[str, ...]  # of experts, that it reads as the CPU holds them. It takes others as int8.
    most_cache_values: int = 1 << 62  # in one layer's keys

    def converts(self, weight: Weight) -> bool:
        if weight.param.role is Role.EXPERTS:
            return not held_as_int4(weight) and weight.main.type not in ("I8", *self.tile_types)
        return weight.main.type in BLOCK_TYPES

    def sent_bytes(self, experts: Weight) -> int:
        """What the CPU's experts take once they have been sent to the card. An int8 row has a float32 scale."""
        return experts.nbytes if experts.main.type in self.tile_types else experts.size + 4 * experts.main.rows

    def held_bytes(self, weight: Weight, has_int8_matmul: bool = True) -> int:
        if held_as_int4(weight):
            return weight.size // 2 + weight.size // 32  # at most, with the scales
        if weight.param.role is Role.EXPERTS:
            return self.sent_bytes(weight)
        return weight.size if held_as_int8(weight) and has_int8_matmul else 2 * weight.size


def held_as_int8(weight: Weight) -> bool:
    """No linear op reads GGML's blocks. Those of projections become W8A8, at half the memory of floats."""
    tensor, role = weight.main, weight.param.role
    is_wanted = tensor.type == "I8" or role is Role.EXPERTS or (tensor.type in BLOCK_TYPES and role is Role.LINEAR)
    return is_wanted and max(tensor.shape[-2:]) <= LONGEST_INT8_SIDE


def held_as_int4(weight: Weight) -> bool:
    return weight.param.role is Role.EXPERTS and weight.main.type == "I4_256"
