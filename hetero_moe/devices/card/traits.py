"""How a card holds weights. No torch here, so that a box without a card can plan for one."""

from dataclasses import dataclass

from hetero_moe.weights.params import Role
from hetero_moe.weights.weight import BLOCK_TYPES, Weight

TRANSFER_BYTES = 256 << 20  # the most experts that are sent to a card at once
MOST_BANK_SLOTS = 1024  # the experts in one call of a grouped matmul
INT4_GROUP = 32  # as in kernels/ops/export.h
LONGEST_INT8_SIDE = 65535  # of a matrix, for the int8 matmul


@dataclass(frozen=True)
class Card:
    min_head_dim: int  # narrower attention heads are padded to it
    max_model_len: int
    tile_types: tuple[str, ...]  # of experts, that it reads as the CPU holds them. It takes others as int8,
    int4_types: tuple[str, ...] = ()  # but for these, whose 4-bit levels it takes with a scale and an offset a group
    most_cache_values: int = 1 << 62  # in one layer's keys

    def converts(self, weight: Weight) -> bool:
        if weight.param.role is Role.EXPERTS:
            return not held_as_int4(weight) and weight.main.type not in ("I8", *self.tile_types)
        return weight.main.type in BLOCK_TYPES and weight.resident_bytes > 0

    def sent_bytes(self, experts: Weight) -> int:
        """What the CPU's experts take once they have been sent to the card."""
        return self.matrix_bytes(experts.main.type, experts.main.rows, experts.main.cols, experts.nbytes)

    def matrix_bytes(self, type: str, rows: int, cols: int, host_bytes: int) -> int:
        if type in self.tile_types:
            return host_bytes
        if type in self.int4_types:
            return rows * (cols // 2 + 4 * cols // INT4_GROUP)
        return rows * (cols + 4)

    def held_bytes(self, weight: Weight, has_int8_matmul: bool = True) -> int:
        if held_as_int4(weight):
            return weight.size // 2 + weight.size // 32  # at most, with the scales
        if weight.param.role is Role.EXPERTS:
            return weight.nbytes if weight.main.type in self.tile_types else weight.size + 4 * weight.main.rows
        return weight.size if held_as_int8(weight) and has_int8_matmul else 2 * weight.size


def held_as_int8(weight: Weight) -> bool:
    """No linear op reads GGML's blocks. Those of projections become W8A8, at half the memory of floats."""
    tensor, role = weight.main, weight.param.role
    is_wanted = tensor.type == "I8" or role is Role.EXPERTS or (tensor.type in BLOCK_TYPES and role is Role.LINEAR)
    return is_wanted and max(tensor.shape[-2:]) <= LONGEST_INT8_SIDE


def held_as_int4(weight: Weight) -> bool:
    return weight.param.role is Role.EXPERTS and weight.main.type == "I4_256"
