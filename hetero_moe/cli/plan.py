"""`hetero-moe plan`"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from hetero_moe.cache.pool import pages_for
from hetero_moe.checkpoints.checkpoint import Checkpoint
from hetero_moe.checkpoints.mtp import for_speculation
from hetero_moe.checkpoints.sharding import shard
from hetero_moe.cli import common
from hetero_moe.convert.servable import Servable
from hetero_moe.devices.card.footprint import ASCEND, CUDA, Card, card_footprint, held_bytes
from hetero_moe.devices.cpu import CpuDevice
from hetero_moe.devices.interface import PAGE_SIZE
from hetero_moe.devices.options import DeviceOptions, device_options, expert_count
from hetero_moe.devices.select import check_device, open_device
from hetero_moe.devices.split import on_host
from hetero_moe.engine.messages import EngineConfig
from hetero_moe.errors import InputError, printable
from hetero_moe.experts.cache import ExpertCache
from hetero_moe.host.threads import start_kernels
from hetero_moe.host.topology import Host
from hetero_moe.placement.parallel import Parallel, share
from hetero_moe.planning.ceilings import Ceilings, Cost, measure_ceilings
from hetero_moe.planning.estimate import open_or_estimate
from hetero_moe.planning.machine import Hardware, read_hardware
from hetero_moe.planning.plan import Plan, make_plan, plan_here
from hetero_moe.weights.layout import Role

_EXPERTS_WORKING = 1 << 30  # about what experts on a card add to its working memory


def _card(config: EngineConfig) -> Card:
    return CUDA if config.device.name == "cuda" else ASCEND


def _plan_for(hardware: Hardware, checkpoint: Checkpoint, config: EngineConfig) -> Plan:
    machine = hardware.machine()
    if config.device.name in ("npu", "cuda") and not machine.card:
        raise InputError(f"--device {config.device.name}: that hardware has no card_memory_gb")
    if machine.card and config.device.name != "cpu":
        hosted = on_host(config.device, checkpoint := checkpoint.with_own_head())
        return make_plan(checkpoint, hosted, partial(card_footprint, _card(config), hosted), machine, config)
    device = CpuDevice(start_kernels(1), config.device)
    prepared = device.prepare(checkpoint)
    return make_plan(prepared, device.hosted, device.footprint, replace(machine, card=None), config)


def _suggestion(plan: Plan, config: EngineConfig) -> Iterator[tuple[str, str]]:
    """For the cards' spare memory, after a KV cache of the size asked for, or else of one context."""
    layers: Counter[int] = Counter()
    for weight in plan.footprint.hosted:
        if weight.module.role is Role.EXPERTS and weight.module.layer is not None:
            layers[weight.module.layer] += held_bytes(_card(config), weight)
    if not layers or not plan.footprint.card_weights or not plan.pages:
        return
    parallel, model, tokens = config.device.parallel, plan.footprint.config, config.kv_cache_tokens or plan.context
    each = max(layers.values()) / model.num_experts * -(-model.num_experts // parallel.tensor)
    spare = plan.needs[0].spare + plan.needs[0].parts.get("for streamed prefill", 0)  # which would give way
    room = int((spare - pages_for(tokens) * plan.footprint.page_bytes - _EXPERTS_WORKING) // each)
    stages = (share(model.num_hidden_layers, stage, parallel.pipeline) for stage in range(parallel.pipeline))
    fitting = [layer for stage in stages for layer in [at for at in stage if at in layers][: max(room, 0)]]
    yield (
        "spare room",
        f"for the experts of {len(fitting)} of the CPU's {len(layers)} layers, beside {tokens:,} KV tokens",
    )
    if fitting:
        name = rf"layers\.({'|'.join(map(str, fitting))})\."
        yield "as a rule", f"- {{match: {{name: '{name}', class: Experts}}, device: npu}}"


def _rows(plan: Plan, ceilings: Ceilings, step_tokens: int) -> Iterator[tuple[str, str]]:
    footprint, cost = plan.footprint, Cost(plan.in_turn)
    experts = sum(each.nbytes for each in footprint.hosted if each.module.role is Role.EXPERTS)
    yield "CPU experts", f"{experts / 1e9:.2f} GB ({experts / 2**30:.1f} GiB)" if experts else "none"
    for need in plan.needs:
        yield need.where.removeprefix("the "), f"{need.listing()}, of {need.available / 1e9:.1f} GB available"
    size = f"{footprint.page_bytes // PAGE_SIZE:,} bytes a token"
    if plan.pages:
        pool = f"{plan.pages * PAGE_SIZE:,} tokens in {plan.pages * footprint.page_bytes / 1e9:.1f} GB"
        yield "KV cache", f"{pool} on {plan.needs[0].where}, at {size}; context {plan.context:,}"
    else:
        yield "KV cache", size
    if footprint.offload:
        streaming = (
            f"steps of up to {plan.streamed_tokens:,} tokens, where that is faster" if plan.streamed_tokens else "off"
        )
        yield "card's help", f"{plan.hot_experts} hot experts a layer; streamed prefill: {streaming}"
    read, macs = cost.of(1, 1, 0)
    yield "a token", f"{read / 1e9:.2f} GB read from host memory, {macs / 1e9:.2f} G multiply-adds on the CPU"
    knows_int8 = math.isfinite(ceilings.int8_macs_per_s)
    int8 = f", {ceilings.int8_macs_per_s / 1e9:,.0f} int8 GMAC/s" if knows_int8 else ""
    yield "host's limits", f"{ceilings.read_bytes_per_s / 1e9:,.1f} GB/s{int8}"
    cases = [("decode", 1, 1, 0), ("decode, 4", 4, 4, 0), ("prefill", step_tokens, 1, step_tokens // 2)]
    for case, tokens, sequences, context in cases[: 2 + knows_int8] if read else ():
        seconds, bound = ceilings.least(*cost.of(tokens, sequences, context))
        yield case, f"at most {tokens / seconds:,.1f} tokens/s, bound by {bound}"


def plan(
    model_argument: common.ModelArgument = None,
    model: common.Model = None,
    hardware: Annotated[
        Path | None, Option(help="A file like those in configs/hardware, or the name of one. Default: this machine.")
    ] = None,
    quantization: common.Quantization = "auto",
    device: common.Device = "auto",
    rules: common.RuleFile = None,
    threads: common.Threads = None,
    numa_nodes: common.NumaNodes = None,
    max_model_len: common.MaxModelLen = None,
    max_num_seqs: common.MaxNumSeqs = EngineConfig.max_num_seqs,
    max_num_batched_tokens: common.StepTokens = EngineConfig.max_num_batched_tokens,
    kv_cache_tokens: common.KvCacheTokens = None,
    speculation: common.Speculation = "auto",
    expert_cache: common.ExpertCache = None,
    gpu_memory_utilization: common.CardShare = DeviceOptions.memory_utilization,
    device_experts: common.DeviceExperts = "0",
    streamed_prefill_tokens: common.StreamedTokens = DeviceOptions.streamed_prefill_tokens,
    tensor_parallel_size: common.TensorParallel = 1,
    pipeline_parallel_size: common.PipelineParallel = 1,
    enable_expert_parallel: common.ExpertParallel = False,
) -> None:
    """Say whether a model fits, and how fast it could be. MODEL may be just a config.json."""
    options = device_options(device, "auto", rules, threads, None, numa_nodes)
    check_device(replace(options, name="auto") if hardware and options.name in ("npu", "cuda") else options)
    described = read_hardware(hardware) if hardware else None
    checkpoint = open_or_estimate(common.one_model(model_argument, model), quantizes=quantization != "none")
    checkpoint = for_speculation(checkpoint, speculation) if checkpoint.files else checkpoint
    parallel = Parallel(tensor_parallel_size, pipeline_parallel_size, enable_expert_parallel)
    options = replace(
        options,
        memory_utilization=gpu_memory_utilization,
        parallel=parallel,
        device_experts=expert_count(device_experts),
        streamed_prefill_tokens=streamed_prefill_tokens,
    )
    config = EngineConfig(
        Servable(checkpoint.path), options, max_model_len, max_num_seqs, max_num_batched_tokens, kv_cache_tokens
    )
    if described:
        result = _plan_for(described, checkpoint, config)
        ceilings = Ceilings(1e9 * described.read_gb_s, 1e9 * (described.int8_gmac_s or math.inf))
    else:
        host, opened = Host.current(), open_device(options)
        prepared, provided = opened.prepare(checkpoint), 0
        if expert_cache:
            hosted = opened.footprint(shard(prepared, parallel, opened.hosted), 1).hosted
            provided = ExpertCache(expert_cache, opened.experts.context, checkpoint.identity(), hosted).provided_bytes
        result, _ = plan_here(host, opened, prepared, config, provided)
        ceilings = measure_ceilings(opened.experts.context, 2, host.available_bytes() // 4)
    parameters = sum(weight.main.rows * weight.main.cols for weight in checkpoint.weights.values())
    source = (
        f"from the headers of {checkpoint.kind}" if checkpoint.files else "estimated: Q4_K_M experts, W8A8 the rest"
    )
    rows = [
        ("model", f"{checkpoint.config.model_type}, {parameters / 1e9:,.1f} B parameters; sizes {source}"),
        ("machine", f"as described in {printable(str(hardware))}" if hardware else "this one, as measured now"),
        *[("ranks", f"tensor {parallel.tensor} x pipeline {parallel.pipeline}; a card's figures are the fullest's")]
        * (parallel.size > 1),
        *_rows(result, ceilings, max_num_batched_tokens),
        *_suggestion(result, config),
    ]
    for label, text in rows:
        print(f"{label + ':':16}{text}")
    card = " They leave out the card's time." if result.footprint.card_weights else ""
    print(f"\nWorking memory and speeds are estimates. The speeds are ceilings, which no real run reaches.{card}")
    if result.refusal:
        raise InputError(f"it does not fit: {result.refusal}")
