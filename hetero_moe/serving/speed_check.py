"""Is this speed normal for this machine, and if not, why?"""

from collections.abc import Iterator
from dataclasses import dataclass

from hetero_moe import _kernels
from hetero_moe.engine.meter import Work
from hetero_moe.host.process import Usage, misplaced_share
from hetero_moe.host.threads import Threads
from hetero_moe.host.topology import Host
from hetero_moe.planning.ceilings import Ceilings

# Healthy runs reach 45% or more. Large batches reach less: reading and multiplying then take about as long as each
# other, and the ceiling counts only one of them.
_LOW, _LOW_IN_BATCHES, _LARGE_BATCH = 0.33, 0.18, 4


@dataclass(frozen=True)
class Diagnosis:
    tokens_per_s: float
    ceiling_tokens_per_s: float | None  # None if a card does all the work
    expert_bytes_per_s: float
    is_low: bool
    causes: list[str]  # likeliest first

    def __str__(self) -> str:
        rate, ceiling = self.tokens_per_s, self.ceiling_tokens_per_s
        if ceiling is None:
            return f"decode runs at {rate:.1f} tokens/s, all on the card, whose ceiling is not known"
        text = f"decode runs at {rate:.1f} tokens/s, {rate / ceiling:.0%} of this machine's ceiling of {ceiling:.1f}"
        causes = "; ".join(self.causes)
        if self.is_low:
            return f"{text}, which is low. " + (f"Likely cause: {causes}" if causes else _UNKNOWN)
        return f"{text}, which is normal" + (f". It could be faster: {causes}" if causes else "")


_UNKNOWN = "No cause shows: the model may be too small to fill the cores, or --profile may show a slow device"


def standing_causes(host: Host, threads: Threads, isa: str, has_graphs: bool) -> Iterator[str]:
    """Causes of slowness that lie in the set-up, and so are known once the model has loaded."""
    cpus = threads.cpus
    fastest = _kernels.supported_isas()[0]
    if (share := misplaced_share(host, threads.shares)) > 0.15:
        yield f"remote memory: {share:.0%} is on the wrong NUMA node (allow binding: --cap-add SYS_NICE)"
    if len(cpus) > (fitting := min(len(host.one_cpu_per_core(cpus)), host.cpu_quota())):
        yield f"too many threads: {len(cpus)} on {fitting} cores' worth of CPU (lower --threads)"
    if not has_graphs:
        yield "no graph: each step is recorded anew (drop --enforce-eager and --plain-ops)"
    if isa != fastest:
        yield f"a slow ISA: {isa}, where this CPU runs {fastest} (drop --isa)"
    elif isa == "scalar":
        yield "a slow ISA: this CPU has no vector instructions that the kernels can use"
    if not host.has_huge_pages():
        yield "huge pages are off (see `hetero-moe doctor`)"


def disk_causes(decode: Work, is_filling: bool) -> Iterator[str]:
    if is_filling:
        yield "the experts are still being loaded"
    elif (share := decode.disk_seconds / decode.seconds) > 0.1:
        remedy = "more memory, fewer bits or a faster disk would help"
        yield f"the disk: {share:.0%} of the time was spent waiting for experts ({remedy})"


def passing_causes(before: Usage, after: Usage, steps: float) -> Iterator[str]:
    faults = after.major_faults - before.major_faults
    is_faulting = faults > steps
    is_much_swapped = after.swapped_bytes > after.resident_bytes / 50
    if is_much_swapped or (is_faulting and after.swapped_bytes):
        yield f"swap: {after.swapped_bytes / 1e6:,.0f} MB is swapped out, with {faults} major faults (use --mlock)"
    elif is_faulting:  # a library's first use reads its pages too
        yield f"page faults: {faults} waited for the disk (if they go on, memory is short)"
    fewer_threads = "lower --threads, or " if after.cpus > 1 else ""
    if after.throttled_periods > before.throttled_periods:
        yield f"CPU throttling: the container's quota ran out ({fewer_threads}raise the quota)"
    if after.thermal_events > before.thermal_events:
        yield "CPU throttling: it is too hot"
    running = max(after.running_s - before.running_s, 1e-3)
    if (waited := (after.runnable_s - before.runnable_s) / running) > 0.15:
        remedy = f"{fewer_threads}keep other programs off them"
        yield f"busy cores: threads waited {waited:.0%} as long as they ran ({remedy})"
    # Steal is counted while we idle too, so it is not set against the time that we ran.
    if (stolen := (after.stolen_s - before.stolen_s) / max(after.cpu_s - before.cpu_s, 1e-3)) > 0.1:
        yield f"a busy neighbour: the hypervisor took {stolen:.0%} of the CPUs' time"


def diagnose(decode: Work, ceilings: Ceilings, causes: list[str]) -> Diagnosis:
    least, _ = ceilings.least(decode.read_bytes, decode.macs, decode.disk_bytes)
    low = _LOW if decode.tokens <= _LARGE_BATCH * decode.steps else _LOW_IN_BATCHES
    bandwidth = decode.expert_bytes / decode.expert_seconds if decode.expert_seconds else 0
    ceiling = decode.tokens / least if least else None
    return Diagnosis(decode.tokens / decode.seconds, ceiling, bandwidth, 0 < least < low * decode.seconds, causes)
