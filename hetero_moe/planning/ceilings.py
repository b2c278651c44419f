"""This machine's memory bandwidth and int8 rate, and the least time in which it could do some work."""

from dataclasses import dataclass

from hetero_moe import _kernels

_BUFFER_BYTES = 2 << 30  # several times the largest L3


@dataclass(frozen=True)
class Ceilings:
    read_bytes_per_s: float
    int8_macs_per_s: float

    def least(self, read: float, macs: float) -> tuple[float, str]:
        """The least seconds for so many bytes and multiply-adds, and which of the two limits sets them."""
        return max((read / self.read_bytes_per_s, "memory"), (macs / self.int8_macs_per_s, "int8"))


def measure_ceilings(context: _kernels.Context, rounds: int = 5, most_bytes: int = _BUFFER_BYTES) -> Ceilings:
    return Ceilings(context.read_bandwidth(min(most_bytes, _BUFFER_BYTES), rounds), context.int8_rate(rounds))
