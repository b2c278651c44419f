"""`hetero-moe plan`"""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

from hetero_moe.checkpoints.checkpoint import Checkpoint
from hetero_moe.checkpoints.mtp import for_speculation
from hetero_moe.checkpoints.sharding import shard
from hetero_moe.cli.flags import ModelChoice, with_flags
from hetero_moe.devices.ascend.traits import ASCEND
from hetero_moe.devices.card.traits import Card
from hetero_moe.devices.cuda.traits import CUDA
from hetero_moe.devices.ops import PAGE_SIZE
from hetero_moe.devices.select import check_device, open_device
from hetero_moe.errors import InputError, printable
from hetero_moe.experts.cache import ExpertCache
from hetero_moe.host.threads import plan_threads, start_kernels
from hetero_moe.host.topology import Host
from hetero_moe.options import EngineOptions, ServeOptions
from hetero_moe.planning.ceilings import Ceilings, measure_ceilings
from hetero_moe.planning.cost import StepCost
from hetero_moe.planning.estimate import open_or_estimate
from hetero_moe.planning.footprint import host_weights
from hetero_moe.planning.machine import Hardware, read_hardware, this_machine
from hetero_moe.planning.placement import place
from hetero_moe.planning.plan import Plan, make_plan
from hetero_moe.planning.spare_room import spare_room
from hetero_moe.weights.params import Role

Row = tuple[str, str]


@with_flags
def plan(
    model: ModelChoice,
    options: ServeOptions,
    hardware: Annotated[
        Path | None, Option(help="A file like those in configs/hardware, or the name of one. Default: this machine.")
    ] = None,
) -> None:
    """Say whether a model fits, and how fast it could be. It takes serve's flags. MODEL may be just a config.json."""
    options.check()
    if not hardware:
        check_device(options)
    described = read_hardware(hardware) if hardware else None
    checkpoint = open_or_estimate(model.name, quantizes=options.quantization != "none")
    checkpoint = for_speculation(checkpoint, options.speculation)
    result, card, ceilings = _plan_for(described, checkpoint, options) if described else _plan_here(checkpoint, options)

    rows = [
        *_model_rows(checkpoint, options, hardware),
        *_memory_rows(result),
        *_speed_rows(result, ceilings, options.max_num_batched_tokens),
        *(_spare_room_rows(result, card, options) if card else ()),
    ]
    for label, text in rows:
        print(f"{label + ':':16}{text}")
    caveat = " They leave out the card's time." if card else ""
    print(f"\nWorking memory and speeds are estimates. The speeds are ceilings, which no real run reaches.{caveat}")
    if result.refusal:
        raise InputError(f"it does not fit: {result.refusal}")


def _plan_for(hardware: Hardware, checkpoint: Checkpoint, options: EngineOptions) -> tuple[Plan, Card | None, Ceilings]:
    machine, parallel = hardware.machine(), options.first_rank()
    if options.device in ("npu", "cuda") and not machine.card:
        raise InputError(f"--device {options.device}: that hardware has no card_memory_gb")
    card = None
    if machine.card and options.device != "cpu":
        card = CUDA if options.device == "cuda" else ASCEND
    else:
        machine = replace(machine, card=None)
    placed = place(checkpoint, options, parallel, card, start_kernels(1))
    ceilings = Ceilings(1e9 * hardware.read_gb_s, 1e9 * (hardware.int8_gmac_s or math.inf))
    return make_plan(placed, options, parallel, card, machine), card, ceilings


def _plan_here(checkpoint: Checkpoint, options: EngineOptions) -> tuple[Plan, Card | None, Ceilings]:
    host, parallel = Host.current(), options.first_rank()  # before the device narrows this thread's CPUs
    device = open_device(options, parallel, options.rules)
    placed, cached_bytes = place(checkpoint, options, parallel, device.card, device.context), 0
    if options.expert_cache:
        own = host_weights(shard(placed, parallel), device.card)
        cached_bytes = ExpertCache(options.expert_cache, device.context, checkpoint.cache_key(), own).provided_bytes
    threads = plan_threads(host, options.threads, options.numa_nodes, device.card is not None, parallel)
    machine = this_machine(host, threads, device.card_memory(), cached_bytes)
    result = make_plan(placed, options, parallel, device.card, machine)
    return result, device.card, measure_ceilings(device.context, host.available_bytes() // 4)


def _model_rows(checkpoint: Checkpoint, options: EngineOptions, hardware: Path | None) -> Iterator[Row]:
    source = (
        f"from the headers of {checkpoint.kind}" if checkpoint.files else "estimated: Q4_K_M experts, W8A8 the rest"
    )
    spec = checkpoint.spec
    in_mtp = sum(each.size for each in checkpoint.weights.values() if each.param.layer == spec.num_hidden_layers)
    yield "model", f"{spec.model_type}, {(checkpoint.parameter_count - in_mtp) / 1e9:,.1f} B parameters; sizes {source}"
    if in_mtp:
        yield "MTP layer", f"{in_mtp / 1e9:,.1f} B more, counted below; --speculation ngram leaves it out"
    yield "machine", f"as described in {printable(str(hardware))}" if hardware else "this one, as measured now"
    if (parallel := options.first_rank()).size > 1:
        yield "ranks", f"tensor {parallel.tensor} x pipeline {parallel.pipeline}; a card's figures are the fullest's"


def _memory_rows(plan: Plan) -> Iterator[Row]:
    footprint = plan.footprint
    experts = sum(each.nbytes for each in footprint.on_host if each.param.role is Role.EXPERTS)
    yield "CPU experts", f"{experts / 1e9:.2f} GB ({experts / 2**30:.1f} GiB)" if experts else "none"
    for budget in plan.budgets:
        yield budget.where.removeprefix("the "), f"{budget.listing()}, of {budget.available / 1e9:.1f} GB available"
    size = f"{footprint.page_bytes // PAGE_SIZE:,} bytes a token"
    if plan.pages:
        pool = f"{plan.pages * PAGE_SIZE:,} tokens in {plan.pages * footprint.page_bytes / 1e9:.1f} GB"
        yield "KV cache", f"{pool} on {plan.cache_budget.where}, at {size}; context {plan.max_model_len:,}"
    else:
        yield "KV cache", size
    if state_bytes := footprint.state_bytes:
        yield "snapshots", f"{plan.snapshots} of the recurrent state, at {state_bytes / 1e6:,.1f} MB each"
    if footprint.offload:
        tokens = plan.streamed_tokens
        streaming = f"steps of up to {tokens:,} tokens, where that is faster" if tokens else "off"
        yield "card's help", f"{plan.hot_experts} hot experts a layer; streamed prefill: {streaming}"


def _speed_rows(plan: Plan, ceilings: Ceilings, step_tokens: int) -> Iterator[Row]:
    cost = StepCost(plan.critical_path)
    read_bytes, macs = cost.of(1, 1, 0)
    yield "a token", f"{read_bytes / 1e9:.2f} GB read from host memory, {macs / 1e9:.2f} G multiply-adds on the CPU"
    knows_int8 = math.isfinite(ceilings.int8_macs_per_s)
    int8 = f", {ceilings.int8_macs_per_s / 1e9:,.0f} int8 GMAC/s" if knows_int8 else ""
    yield "host's limits", f"{ceilings.read_bytes_per_s / 1e9:,.1f} GB/s{int8}"
    if not read_bytes:
        return
    cases = {"decode": (1, 1, 0), "decode, 4": (4, 4, 0)}  # tokens, sequences and context
    if knows_int8:
        cases["prefill"] = (step_tokens, 1, step_tokens // 2)
    for case, (tokens, sequences, context) in cases.items():
        seconds, bound = ceilings.least(*cost.of(tokens, sequences, context))
        yield case, f"at most {tokens / seconds:,.1f} tokens/s, bound by {bound}"


def _spare_room_rows(plan: Plan, card: Card, options: EngineOptions) -> Iterator[Row]:
    if not (room := spare_room(plan, card, options)):
        return
    layers = f"{len(room.fitting_layers)} of the CPU's {room.host_layers} layers"
    yield "spare room", f"for the experts of {layers}, beside {room.kv_tokens:,} KV tokens"
    if room.fitting_layers:
        name = rf"layers\.({'|'.join(map(str, room.fitting_layers))})\."
        yield "as a rule", f"- {{match: {{name: '{name}', class: Experts}}, device: npu}}"
