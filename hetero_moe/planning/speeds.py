"""The speed that a plan cannot pass, and the speed that it is likely to have."""

from typing import NamedTuple

from hetero_moe.planning.ceilings import Ceilings
from hetero_moe.planning.cost import StepCost, missed_bytes, read_share
from hetero_moe.planning.plan import Plan

# The shares of a memory's bandwidth and of the int8 peak that a whole step is taken to reach. They are lower than
# the expert layer's in docs/performance.md, since a description often gives limits that hold only in theory.
_LIKELY_READING, _LIKELY_INT8 = 0.6, 0.55
_HIDDEN_SHARE = 0.4  # of a step, during which the disk can read
_CARD_LAYER_S = 1e-4  # a guess, for a layer's small ops on a card and for its hand-off


class Speed(NamedTuple):
    """In tokens a second, of all requests together."""

    most: float | None  # by the CPU's part alone, if it has any
    bound: str  # what sets that
    likely: float


def speed_of(plan: Plan, host: Ceilings, card_bytes_per_s: float, tokens: int, sequences: int, context: int) -> Speed:
    """A step waits for the card and for the CPU in turn, so their times add up."""
    footprint = plan.critical_path
    work = StepCost(footprint, plan.hot_experts).of(tokens, sequences, context)
    least, bound = host.least(*work, disk_bytes(plan, tokens))
    seconds, _ = Ceilings(_LIKELY_READING * host.read_bytes_per_s, _LIKELY_INT8 * host.int8_macs_per_s).least(*work)
    seconds = seconds_with_disk(plan, seconds, host.disk_bytes_per_s, tokens)
    if footprint.card_weights:
        read = sum(size * read_share(share, tokens) for share, size in footprint.card_bytes.items())
        seconds += read / (_LIKELY_READING * card_bytes_per_s) + _CARD_LAYER_S * len(footprint.spec.layers)
    return Speed(tokens / least if least else None, bound, tokens / seconds)


def disk_bytes(plan: Plan, tokens: int) -> float:
    """What a step is likely to read from the disk. What a card holds need not be in host memory too."""
    footprint = plan.critical_path
    on_card = plan.hot_experts / footprint.offload.experts if footprint.offload else 0
    return missed_bytes(footprint, plan.expert_share + on_card, tokens)


def seconds_with_disk(plan: Plan, seconds: float, disk_bytes_per_s: float, tokens: int) -> float:
    """For a step that would take so long with all experts in memory. A layer's misses are known only once its router
    has run, so only the experts' own work can hide the reads."""
    reading = disk_bytes(plan, tokens) / disk_bytes_per_s
    return seconds + reading - _HIDDEN_SHARE * min(seconds, reading)


def likely_hit_rate(plan: Plan) -> float:
    """The share of a decoded token's experts that need no read."""
    return 1 - disk_bytes(plan, 1) / plan.critical_path.experts.of_token


def describe_paging(plan: Plan, disk_bytes_per_s: float) -> str:
    all_gb = plan.footprint.experts.all / 1e9
    held = f"memory holds {plan.expert_share * all_gb:.1f} of the experts' {all_gb:.1f} GB"
    return f"{held}, and the rest are read from the disk at {disk_bytes_per_s / 1e9:.1f} GB/s"
