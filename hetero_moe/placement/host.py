"""The cores and memory that this process may use, and the native thread pool that goes on them."""

import logging
import os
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

    def choose_cpus(self, threads: int | None) -> list[int]:
        """One CPU a physical core, within the CPU quota. More `threads` than cores go on SMT siblings."""
        firsts: dict[str, int] = {}
        for cpu in sorted(self.allowed_cpus):
            core = self._read(f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or str(cpu)
            firsts.setdefault(core, cpu)
        cores = list(firsts.values())
        if threads is None:
            return cores[: self._cpu_quota()]
        if threads > len(self.allowed_cpus):
            log.warning("--threads %d is more than the %d CPUs allowed; using those", threads, len(self.allowed_cpus))
        return (cores + sorted(self.allowed_cpus - set(cores)))[:threads]

    def available_bytes(self) -> int:
        available = [1024 * _counters(self._read("proc/meminfo"))["MemAvailable:"]]
        for folder in self._cgroups("memory"):
            limit = self._read(folder / "memory.max") or self._read(folder / "memory.limit_in_bytes")
            if limit.isdigit():
                used = _counters(self._read(folder / "memory.stat"))  # the page cache gives way, so it does not count
                available.append(int(limit) - used.get("anon", used.get("total_rss", 0)))
        return min(available)

    def has_huge_pages(self) -> bool:
        setting = self._read("sys/kernel/mm/transparent_hugepage/enabled")
        return "[always]" in setting or "[madvise]" in setting

    def numa_nodes(self) -> int:
        return len(list(self.root.glob("sys/devices/system/node/node[0-9]*"))) or 1


def _counters(text: str) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, text.splitlines())}


def start_kernels(threads: int | None = None, isa: str | None = None) -> _kernels.Context:
    """Starts the thread pool, after checking the instruction set's kernels against their scalar twins."""
    supported = _kernels.supported_isas()
    if isa is not None and isa not in supported:
        raise InputError(f"--isa {isa}: this CPU runs {', '.join(supported)}")
    if isa is None and supported == ["scalar"]:
        log.warning("this CPU has no AVX2, so the scalar kernels will run; they are many times slower")
    return _kernels.Context(Host.current().choose_cpus(threads), isa or supported[0])
