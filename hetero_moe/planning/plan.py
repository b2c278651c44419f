"""Whether a model fits a machine, and with how large a KV cache. `plan` prints this, and `serve` obeys it."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

from hetero_moe.cache.pool import pages_for
from hetero_moe.checkpoints.checkpoint import Checkpoint
from hetero_moe.checkpoints.sharding import shard
from hetero_moe.devices.footprint import Footprint, together
from hetero_moe.devices.interface import Device
from hetero_moe.engine.messages import EngineConfig
from hetero_moe.errors import InputError
from hetero_moe.host.threads import Threads, plan_threads
from hetero_moe.host.topology import Host
from hetero_moe.placement.parallel import Parallel
from hetero_moe.planning.machine import Machine, this_machine
from hetero_moe.planning.sizing import size_cache

_HOST_CACHE_SHARE = 0.5  # of the spare bytes, when no flag sizes the cache; the rest is for whatever else runs here


@dataclass(frozen=True)
class Need:
    where: str
    parts: dict[str, int]  # bytes, by what they are for
    available: int
    advice: str = ""

    @property
    def spare(self) -> int:
        return self.available - sum(self.parts.values())

    def listing(self) -> str:
        return ", ".join(f"{size / 1e9:.2f} GB {what}" for what, size in self.parts.items())


@dataclass(frozen=True)
class Plan:
    footprint: Footprint  # of the ranks on this host
    in_turn: Footprint  # of one rank in each stage: the work that a step waits for
    needs: list[Need]  # before the KV cache, which goes in the first
    pages: int = 0
    context: int = 0
    refusal: str | None = None
    hot_experts: int = 0  # of each layer
    streamed_tokens: int = 0  # the longest step that there is room to stream


def _needs(footprint: Footprint, machine: Machine, utilization: float) -> Iterator[Need]:
    if machine.card:
        free, total = machine.card
        parts = {"for weights": footprint.card_weights, "to work in": footprint.card_working}
        advice = f"{free / 1e9:.1f} GB are free, less --gpu-memory-utilization"
        yield Need("the card", parts, int(free - (1 - utilization) * total), advice)
    parts = {"for weights": footprint.host_weights, "to work in": footprint.host_working}
    yield Need("the host", parts, machine.available, "that is within a cgroup's limit" * machine.is_contained)
    for number, node in machine.nodes.items():
        advice = "a node holds weights in proportion to its threads; see --numa-nodes"
        yield Need(
            f"NUMA node {number}", {"for weights": int(node.share * parts["for weights"])}, node.available, advice
        )


def _with_offload(plan: Plan, config: EngineConfig) -> Plan:
    """A number of hot experts must fit. Streaming, and then `auto`, take what the KV cache can spare: all but what its
    flags ask for, and at least half if none does."""
    options, footprint = config.device, plan.footprint
    if not (offload := footprint.offload):
        return plan
    card, host, *nodes = plan.needs
    hot = 0 if options.device_experts == "auto" else min(options.device_experts, footprint.config.num_experts)
    spare = card.spare - hot * offload.hot_bytes
    wanted = config.max_num_seqs * pages_for(config.max_model_len or footprint.longest_context) * footprint.page_bytes
    least = pages_for(config.kv_cache_tokens or config.max_model_len or 0) * footprint.page_bytes
    spare -= least if config.kv_cache_tokens else max(least, min(wanted, spare // 2))
    usual, tokens = config.max_num_batched_tokens, options.streamed_prefill_tokens
    tokens = min(tokens, usual + (spare - offload.stream_bytes) // offload.token_bytes)
    tokens = tokens if spare >= offload.stream_bytes else 0
    streaming = (offload.stream_bytes + max(0, tokens - usual) * offload.token_bytes) * bool(tokens)
    if options.device_experts == "auto":
        hot = min(max(0, spare - streaming) // offload.hot_bytes, footprint.config.num_experts)
    parts = {"for hot experts": hot * offload.hot_bytes, "for streamed prefill": streaming}
    card = replace(card, parts=card.parts | {what: size for what, size in parts.items() if size})
    host = replace(host, parts=host.parts | {"to send experts from": offload.ring_bytes}) if hot or tokens else host
    return replace(plan, needs=[card, host, *nodes], hot_experts=hot, streamed_tokens=tokens)


def make_plan(
    checkpoint: Checkpoint,
    hosted: Collection[str],
    footprint_of: Callable[[Checkpoint, int], Footprint],
    machine: Machine,
    config: EngineConfig,
) -> Plan:
    def of(rank: Parallel) -> Footprint:
        return footprint_of(shard(checkpoint, rank, hosted), config.max_num_batched_tokens)

    parallel = config.device.parallel
    footprint = together([of(rank) for rank in parallel.on_this_host])
    if config.kv_cache_dir:
        footprint = replace(footprint, host_working=footprint.host_working + int(1e9 * config.kv_cache_host_gb))
    needs = list(_needs(footprint, machine, config.device.memory_utilization))
    plan = _with_offload(Plan(footprint, of(Parallel(parallel.tensor)), needs), config)
    needs = plan.needs
    for need in needs:
        if need.spare < 0:
            wanted, advice = need.available - need.spare, f"; {need.advice}" if need.advice else ""
            has = f"and has {need.available / 1e9:.1f} GB ({wanted:,} bytes against {need.available:,})"
            return replace(plan, refusal=f"{need.where} needs {need.listing()}, {has}{advice}")
    share = 1 if machine.card else _HOST_CACHE_SHARE
    try:
        context, pages = size_cache(config, footprint.longest_context, footprint.page_bytes, needs[0].spare, share)
    except InputError as error:
        return replace(plan, refusal=str(error))
    return replace(plan, pages=pages, context=context)


def plan_here(
    host: Host, device: Device[Any], prepared: Checkpoint, config: EngineConfig, provided: int = 0
) -> tuple[Plan, Threads]:
    """`host` must be from before the device was opened, which may have narrowed this thread's CPUs. `provided`
    bytes of the weights are in memory that the host does not count as available."""
    card, options = device.card_memory(), config.device
    threads = plan_threads(host, options.threads, options.numa_nodes, card is not None, options.parallel)
    machine = this_machine(host, threads, card, provided)
    return make_plan(prepared, device.hosted, device.footprint, machine, config), threads
