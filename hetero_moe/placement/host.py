"""The cores and memory that this process may use, and the native thread pool that goes on them."""

import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from hetero_moe import _kernels
from hetero_moe.errors import InputError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Host:
    allowed_cpus: frozenset[int]
    root: Path = Path("/")  # where sys/ and proc/ are

    @staticmethod
    def current() -> "Host":
        return Host(frozenset(os.sched_getaffinity(0)))

    def _read(self, path: str | Path) -> str:
        """Empty where the kernel or the container does not show the file, which means no such limit."""
        try:
            return (self.root / path).read_text().strip()
        except OSError:
            return ""

    def _cgroups(self, controller: str) -> list[Path]:
        """Our cgroup and its ancestors, in either version's tree: any of them may hold the limit."""
        folders = []
        for line in self._read("proc/self/cgroup").splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                folders += [Path("sys/fs/cgroup", controllers, each) for each in (own, *own.parents)]
        return folders

    def _cpu_quota(self) -> int:
        quotas = [len(self.allowed_cpus)]
        for folder in self._cgroups("cpu"):
            words = " ".join(self._read(folder / name) for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"))
            match words.split():
                case [quota, period] if quota.isdigit():
                    quotas.append(max(1, int(quota) // int(period)))
        return min(quotas)

    def choose_cpus(self, threads: int | None, beside_accelerator: bool = False) -> list[int]:
        """One CPU a physical core, within the CPU quota. More `threads` than cores go on SMT siblings."""
        firsts: dict[str, int] = {}
        for cpu in sorted(self.allowed_cpus):
            core = self._read(f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or str(cpu)
            firsts.setdefault(core, cpu)
        cores = list(firsts.values())
        if threads is None:
            cores = cores[: self._cpu_quota()]
            # Pinned workers spin, and would starve the threads that feed the card and run its callbacks.
            return cores[: len(cores) - min(4, len(cores) // 4) * beside_accelerator]
        if threads > len(self.allowed_cpus):
            log.warning("--threads %d is more than the %d CPUs allowed; using those", threads, len(self.allowed_cpus))
        return (cores + sorted(self.allowed_cpus - set(cores)))[:threads]

    def _memory_limits(self) -> Iterator[tuple[int, int]]:
        """Each cgroup's limit, and how much of it is used."""
        for folder in self._cgroups("memory"):
            limit = self._read(folder / "memory.max") or self._read(folder / "memory.limit_in_bytes")
            if limit.isdigit() and int(limit) < 1 << 62:
                used = _counters(self._read(folder / "memory.stat"))  # the page cache gives way, so it does not count
                yield int(limit), used.get("anon", used.get("total_rss", 0))

    def available_bytes(self) -> int:
        free = 1024 * _counters(self._read("proc/meminfo"))["MemAvailable:"]
        return min([free, *(limit - used for limit, used in self._memory_limits())])

    def container_limits(self) -> list[str]:
        quota = [f"{self._cpu_quota()} CPUs' time"] * (self._cpu_quota() < len(self.allowed_cpus))
        return quota + [f"{limit / 1e9:.1f} GB of memory" for limit, _ in sorted(self._memory_limits())[:1]]

    def swap_bytes(self) -> tuple[int, int]:
        """In all, and in use."""
        counters = _counters(self._read("proc/meminfo"))
        total, free = (1024 * counters.get(name, 0) for name in ("SwapTotal:", "SwapFree:"))
        return total, total - free

    def has_huge_pages(self) -> bool:
        setting = self._read("sys/kernel/mm/transparent_hugepage/enabled")
        return "[always]" in setting or "[madvise]" in setting

    def numa_nodes(self) -> int:
        return len(list(self.root.glob("sys/devices/system/node/node[0-9]*"))) or 1


def _counters(text: str) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, text.splitlines())}


def start_kernels(
    threads: int | None = None, isa: str | None = None, beside_accelerator: bool = False
) -> _kernels.Context:
    """Starts the thread pool, after checking the instruction set's kernels against their scalar twins."""
    supported = _kernels.supported_isas()
    if isa is not None and isa not in supported:
        raise InputError(f"--isa {isa}: this CPU runs {', '.join(supported)}")
    if isa is None and supported == ["scalar"]:
        log.warning("this CPU has no AVX2, so the scalar kernels will run; they are many times slower")
    return _kernels.Context(Host.current().choose_cpus(threads, beside_accelerator), isa or supported[0])
