"""How a card holds a model, and the memory that takes. No torch here, so that a box without a card can plan for one."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from hetero_moe.checkpoints.checkpoint import Checkpoint
from hetero_moe.devices.footprint import Footprint, Offload, host_working_bytes, page_bytes
from hetero_moe.weights.layout import Role
from hetero_moe.weights.weight import BLOCK_TYPES, Weight

PIECE_BYTES = 256 << 20  # of experts, sent at once
_LONGEST_INT8_SIDE = 65535
_WORKSPACE_BYTES = 2 << 30  # ops' workspaces, expanded MLA pieces, the rotary table, and the allocator's slack


@dataclass(frozen=True)
class Card:
    head_dim: int  # narrower heads are padded to it
    longest_context: int
    tile_types: tuple[str, ...]  # of experts, that it reads as the CPU holds them. It takes others as int8.


ASCEND = Card(128, 262144, ())  # the attention op's limits
CUDA = Card(0, 1 << 20, ("Q4_K", "Q6_K", "Q4_0", "I4_32", "I4_32_BF16", "I4_256"))


def held_as_int8(weight: Weight) -> bool:
    """No linear op reads GGML's blocks. Those of projections become W8A8, at half the memory of floats."""
    tensor, role = weight.main, weight.module.role
    wanted = tensor.type == "I8" or role is Role.EXPERTS or (tensor.type in BLOCK_TYPES and role is Role.LINEAR)
    return wanted and max(tensor.shape[-2:]) <= _LONGEST_INT8_SIDE


def held_as_int4(weight: Weight) -> bool:
    return weight.module.role is Role.EXPERTS and weight.main.type == "I4_256"


def _sent_bytes(card: Card, experts: Weight) -> int:
    return experts.nbytes if experts.main.type in card.tile_types else experts.main.rows * (experts.main.cols + 4)


def held_bytes(card: Card, weight: Weight, int8_matmul: bool = True) -> int:
    size = weight.main.rows * weight.main.cols
    if weight.module.role is Role.EXPERTS:
        return size // 2 + size // 32 if held_as_int4(weight) else _sent_bytes(card, weight)  # at most, with scales
    return size if held_as_int8(weight) and int8_matmul else 2 * size


def _offload(card: Card, hosted: Iterable[Weight], token_bytes: int) -> Offload | None:
    sizes: Counter[int | None] = Counter()
    types = defaultdict(list)
    for weight in hosted:
        if weight.module.role is Role.EXPERTS:
            sizes[weight.module.layer] += _sent_bytes(card, weight)
            types[weight.module.layer].append(weight.main.type)
            experts = weight.main.shape[0]
    if not sizes:
        return None
    piece = min(PIECE_BYTES, max(sizes.values()))
    return Offload(sizes.total() // experts, piece * len(set(map(tuple, types.values()))), 2 * piece, token_bytes)


def card_footprint(
    card: Card, hosted: Collection[str], checkpoint: Checkpoint, step_tokens: int, int8_matmul: bool = True
) -> Footprint:
    """The checkpoint must have a head of its own, apart from its embedding."""
    config = checkpoint.config
    on_card = [weight for name, weight in checkpoint.weights.items() if name not in hosted]
    on_host = [weight for name, weight in checkpoint.weights.items() if name in hosted]
    widest = max(config.intermediate_size // checkpoint.parallel.tensor, 256 * config.num_attention_heads)
    experts = [weight.nbytes for weight in on_card if weight.module.role is Role.EXPERTS]
    routed = config.num_experts_per_tok * config.hidden_size * bool(experts)
    token_bytes = 2 * (10 * config.hidden_size + 5 * widest + 3 * routed)
    return Footprint(
        config=config,
        hosted=on_host,
        # The card's own experts pass through the host, a layer at a time.
        host_working=host_working_bytes(config, step_tokens, does_all=False) + 3 * max(experts, default=0),
        page_bytes=page_bytes(checkpoint, max(config.head_dim, card.head_dim)),
        longest_context=min(config.context_length, card.longest_context),
        card_weights=sum(held_bytes(card, weight, int8_matmul) for weight in on_card),
        card_working=_WORKSPACE_BYTES + step_tokens * token_bytes,
        offload=_offload(card, on_host, token_bytes),
    )
