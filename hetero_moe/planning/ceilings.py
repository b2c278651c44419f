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

    def at_least(self, read_bytes_per_s: float, macs_per_s: float) -> "Ceilings":
        """A machine can do whatever it has been seen to do, so real work raises a ceiling that it beats."""
        return Ceilings(max(self.read_bytes_per_s, read_bytes_per_s), max(self.int8_macs_per_s, macs_per_s))


class CeilingMeter:
    """The best rates seen so far. One measurement is noisy, so a benchmark measures again between its rounds."""

    def __init__(self, context: _kernels.Context, most_bytes: int = _BUFFER_BYTES) -> None:
        self._context, self._probe = context, _kernels.BandwidthProbe(context, min(most_bytes, _BUFFER_BYTES))
        self.best = Ceilings(0, 0)

    def measure(self) -> None:
        self.note(self._probe.measure(self._context), self._context.int8_rate())

    def note(self, read_bytes_per_s: float, macs_per_s: float) -> None:
        self.best = self.best.at_least(read_bytes_per_s, macs_per_s)


def measure_ceilings(context: _kernels.Context, most_bytes: int) -> Ceilings:
    meter = CeilingMeter(context, most_bytes)
    for _ in range(2):
        meter.measure()
    return meter.best
