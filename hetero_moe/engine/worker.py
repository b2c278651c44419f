"""One rank, from its options to a runner: open the device, plan with the others, load its share and capture."""

import logging
import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from hetero_moe.cache.store import PageStore
from hetero_moe.checkpoints.mtp import for_speculation
from hetero_moe.checkpoints.sharding import check_cut, shard, warn_of_widening
from hetero_moe.devices.faults import explained
from hetero_moe.devices.interface import PAGE_SIZE
from hetero_moe.devices.select import open_device
from hetero_moe.engine.messages import EngineConfig, Limits
from hetero_moe.engine.runner import Runner
from hetero_moe.engine.speculation.speculator import STEP_ROWS
from hetero_moe.errors import DeviceError, InputError, plain_message
from hetero_moe.experts.cache import ExpertCache
from hetero_moe.host.folders import private_folder
from hetero_moe.host.process import lock_memory
from hetero_moe.host.topology import Host
from hetero_moe.models.decoder import Decoder
from hetero_moe.planning.plan import plan_here
from hetero_moe.progress import Progress
from hetero_moe.weights.files import drop_from_page_cache
from hetero_moe.weights.weight import sizes_by_type

if TYPE_CHECKING:
    from hetero_moe.engine.distributed.ranks import Ranks

log = logging.getLogger(__name__)

R = TypeVar("R")
_PLAIN = (InputError, DeviceError, OSError, MemoryError)


def describe_failure(error: Exception) -> str:
    if isinstance(error, _PLAIN):
        return plain_message(error)
    log.error("the engine failed", exc_info=error)
    return f"the device failed: {explained(error)}"  # torch reports everything as a RuntimeError


class Worker:
    def __init__(
        self,
        config: EngineConfig,
        progress: Progress | None = None,
        on_fault: Callable[[str], None] | None = None,
        port: int | None = None,
    ) -> None:
        """`on_fault` and `port` are for `Ranks`."""
        if config.max_num_batched_tokens < config.max_num_seqs:
            raise InputError("--max-num-batched-tokens must be at least --max-num-seqs")
        if config.kv_cache_dir and not config.prefix_caching:
            raise InputError("--kv-cache-dir is a part of the prefix cache, which has been switched off")
        if config.kv_cache_dir and not config.device.parallel.rank:
            private_folder(config.kv_cache_dir, "kv", "--kv-cache-dir")  # any complaint comes before the loading
        self.host = Host.current()  # before the device narrows this thread's CPUs
        if config.mlock:
            lock_memory(self.host)
        self.checkpoint = for_speculation(config.model.open(), config.speculation)
        parallel = config.device.parallel
        self._identity = self.checkpoint.identity()
        check_cut(self.checkpoint.config, parallel)
        self.ranks: Ranks | None = None
        if parallel.size > 1:
            from hetero_moe.engine.distributed import ranks  # which imports torch

            self.ranks = ranks.Ranks(config, port, on_fault)
        try:
            self.device = open_device(config.device)
            log.info("device: %s", self.device.describe())
            if self.ranks:
                self.ranks.join(self.device)
                sizes = parallel.tensor, parallel.pipeline, self.device.backend
                log.info("ranks: tensor %d x pipeline %d, over %s", *sizes)
            with self.ranks.together() if self.ranks else nullcontext():
                self._plan(config)
                self._load(config, progress)
            self.store = self._open_store(config)
        except BaseException as error:
            if self.ranks:
                self.ranks.confess(plain_message(error) if isinstance(error, Exception) else "it was interrupted")
                self.ranks.close()
            raise

    def _exchange(self, own: R) -> list[R]:
        return self.ranks.group.exchange(own) if self.ranks else [own]

    def _attach_experts(self, config: EngineConfig) -> int:
        """Returns the bytes of this host's weights that take none of its available memory."""
        if not config.expert_cache:
            return 0
        experts, hosted = self.device.experts, self.device.footprint(self._part, 1).hosted
        experts.cache = cache = ExpertCache(config.expert_cache, experts.context, self._identity, hosted)
        log.info("expert cache: %s", cache.describe())
        sizes = self._exchange((cache.provided_bytes, cache.missing_bytes))  # so none sweeps what another is to attach
        provided, missing = zip(*(sizes[each.rank] for each in config.device.parallel.on_this_host), strict=True)
        cache.sweep()
        self._exchange(None)
        cache.check_room(sum(missing))
        return sum(provided)

    def _open_store(self, config: EngineConfig) -> PageStore | None:
        parallel = config.device.parallel
        if not config.kv_cache_dir or parallel.rank:
            return None
        identity = [self._identity, self.device.arithmetic(), parallel.tensor, parallel.pipeline, self.runner.predicts]
        caps = int(1e9 * config.kv_cache_host_gb), int(1e9 * config.kv_cache_dir_gb)
        store = PageStore(self.runner, identity, config.kv_cache_dir, *caps)
        log.info("prefix cache: up to %g GB in %s", config.kv_cache_dir_gb, store.files.folder)
        return store

    def _plan(self, config: EngineConfig) -> None:
        self.checkpoint = self.device.prepare(self.checkpoint)
        self._part = shard(self.checkpoint, config.device.parallel, self.device.hosted)
        provided = self._attach_experts(config)
        self.plan, self.threads = plan_here(self.host, self.device, self.checkpoint, config, provided)
        # This also keeps every rank from loading until all have measured the free memory.
        own = self.plan.pages, self.plan.context, self.plan.refusal, self.plan.streamed_tokens
        pages, contexts, refusals, longest = zip(*self._exchange(own), strict=True)
        if refusal := next(filter(None, refusals), None):
            raise InputError(f"{self.checkpoint.path}: {refusal}")
        self.plan = plan = replace(self.plan, pages=min(pages), context=min(contexts), streamed_tokens=min(longest))
        self.limits = Limits(self.checkpoint.config.vocab_size, plan.context)
        footprint, listing = plan.footprint, sizes_by_type(self.checkpoint.weights.values())
        if on_card := footprint.card_weights / 1e9:
            log.info(
                "placement: %.2f GB of weights on the card, %.2f GB on the host", on_card, footprint.host_weights / 1e9
            )
        log.info("weights: %s from %s (%s)", self.checkpoint.config.model_type, self.checkpoint.kind, listing)
        size = plan.pages * footprint.page_bytes / 1e9
        log.info("KV cache: %d tokens (up to %.1f GB), context %d", plan.pages * PAGE_SIZE, size, plan.context)

    def _load(self, config: EngineConfig, progress: Progress | None) -> None:
        device, part = self.device, self._part
        warn_of_widening(self.checkpoint, part)
        device.keep_hot_experts(self.plan.hot_experts)
        try:
            model = Decoder(device, part, self.plan.pages, progress)
        finally:  # a damaged shard is also the likeliest cause of any other complaint about the weights
            part.confirm()
        config.model.confirm()
        self._exchange(None)  # the others may be reading still, and a card's first collective times out
        for file in part.files:
            drop_from_page_cache(file.path)  # the tiles are the only copy that we need
        rows = max(config.max_num_seqs, STEP_ROWS * (config.speculation != "off"))
        self.step_pages = self.plan.pages if device.limits_step_pages else sys.maxsize
        rows = min(rows, self.step_pages)
        graphs = 0 if config.device.enforce_eager else min(rows, device.most_graphs // (1 + self.checkpoint.runs_mtp))
        self.runner = Runner(device, model, graphs, self.plan.context, self.ranks)
        log.info("graphs: %s", f"decode captured for batch sizes 1 to {graphs}" if graphs else "none; decode is eager")
        self._choose_streaming(config)
        for detour in device.detours():
            log.warning("slower route: %s", detour)

    def _choose_streaming(self, config: EngineConfig) -> None:
        self.long_steps, most = range(0), self.plan.streamed_tokens
        if not self.plan.footprint.offload:
            return
        if config.device.device_experts:
            log.info("hot experts: %d of each layer's are on the card too", self.plan.hot_experts)
        if most and (least := self.device.streaming_crossover(config.max_num_batched_tokens, most)):
            self.device.stream_from(least)
            self.long_steps = range(least, most + 1)
            log.info("streamed prefill: for steps of %d to %d tokens", least, most)
        elif config.device.streamed_prefill_tokens:
            why = f"the CPU is faster at up to {most} tokens" if most else "the card has no room"
            log.info("streamed prefill: off, since %s", why)
