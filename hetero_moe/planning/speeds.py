"""The speed that a plan cannot pass, and the speed that it is likely to have."""

from typing import NamedTuple

from hetero_moe.planning.ceilings import Ceilings
from hetero_moe.planning.cost import StepCost, read_share
from hetero_moe.planning.plan import Plan

# The shares of a memory's bandwidth and of the int8 peak that a whole step is taken to reach. They are lower than
# the expert layer's in docs/performance.md, since a description often gives limits that hold only in theory.
_LIKELY_READING, _LIKELY_INT8 = 0.6, 0.55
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
    least, bound = host.least(*work)
    likely = Ceilings(_LIKELY_READING * host.read_bytes_per_s, _LIKELY_INT8 * host.int8_macs_per_s)
    seconds, _ = likely.least(*work)
    if footprint.card_weights:
        read = sum(size * read_share(share, tokens) for share, size in footprint.card_bytes.items())
        seconds += read / (_LIKELY_READING * card_bytes_per_s) + _CARD_LAYER_S * len(footprint.spec.layers)
    return Speed(tokens / least if least else None, bound, tokens / seconds)
