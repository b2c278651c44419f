"""The work that a step gives the CPU, and the least time in which this machine could do it."""

from collections import defaultdict
from dataclasses import dataclass

from hetero_moe import _kernels
from hetero_moe.devices.footprint import Footprint
from hetero_moe.devices.interface import PAGE_SIZE
from hetero_moe.weights.layout import Role

_BUFFER_BYTES = 2 << 30  # several times the largest L3


@dataclass(frozen=True)
class Ceilings:
    read_bytes_per_s: float
    int8_macs_per_s: float

    def least(self, read: float, macs: float) -> tuple[float, str]:
        """Seconds, and what sets them."""
        return max((read / self.read_bytes_per_s, "memory"), (macs / self.int8_macs_per_s, "int8"))


def measure_ceilings(context: _kernels.Context, rounds: int = 5, most_bytes: int = _BUFFER_BYTES) -> Ceilings:
    return Ceilings(context.read_bandwidth(min(most_bytes, _BUFFER_BYTES), rounds), context.int8_rate(rounds))


class Cost:
    """A card's part of a step is not counted."""

    def __init__(self, footprint: Footprint, hot_experts: int = 0) -> None:
        config, last = footprint.config, f"blk.{footprint.config.num_hidden_layers - 1}.ffn"
        has_head = bool(footprint.card_weights) or any(each.module.role is Role.HEAD for each in footprint.hosted)
        # Bytes and weights, by whether they are experts, whether they run only on rows whose logits are wanted, and
        # the share that a token uses.
        self._groups: dict[tuple[bool, bool, float], list[int]] = defaultdict(lambda: [0, 0])
        for weight in footprint.hosted:
            module, role = weight.module, weight.module.role
            if role is Role.VECTOR or (role is Role.EMBEDDING and has_head):
                continue
            is_head = role in (Role.HEAD, Role.EMBEDDING)
            share = config.num_experts_per_tok / config.num_experts if role is Role.EXPERTS else 1
            uses = 1 if is_head or module.layer is not None else config.num_hidden_layers  # a rotation serves all
            group = self._groups[role is Role.EXPERTS, is_head or module.name.startswith(last), share]
            group[0] += uses * weight.nbytes
            group[1] += uses * weight.main.rows * weight.main.cols
        self._share_on_cpu = 1 - hot_experts / max(config.num_experts, 1)
        self._key_bytes = self._key_macs = 0
        if not footprint.card_weights:
            width = 2 * config.kv_lora_rank + config.qk_rope_head_dim or 2 * config.head_dim
            # Attention is in float32, of which a vector holds a quarter as many.
            self._key_macs = 4 * config.num_hidden_layers * config.num_attention_heads * width
            self._key_bytes = footprint.page_bytes // PAGE_SIZE

    def of(self, tokens: int, sequences: int, context: float, logit_rows: int | None = None) -> tuple[float, float]:
        """Bytes read and int8 multiply-adds, if tokens choose their experts independently and each attends to
        `context` positions."""
        read, macs = sequences * context * self._key_bytes, tokens * context * self._key_macs
        for (_, is_late, share), (size, weights) in self._groups.items():
            rows = (logit_rows or sequences) if is_late else tokens
            read += size * (1 - (1 - share) ** rows)
            macs += weights * share * rows
        return read, macs

    def expert_bytes(self, tokens: int, logit_rows: int) -> float:
        """The CPU experts' part of that reading."""
        return self._share_on_cpu * sum(
            size * (1 - (1 - share) ** (logit_rows if is_late else tokens))
            for (is_experts, is_late, share), (size, _) in self._groups.items()
            if is_experts
        )
