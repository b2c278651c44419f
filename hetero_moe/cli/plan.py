"""`hetero-moe plan`"""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Annotated, get_args

from typer import Option

from hetero_moe.checkpoints.checkpoint import Checkpoint
from hetero_moe.checkpoints.drafts import for_speculation
from hetero_moe.checkpoints.sharding import shard
from hetero_moe.cli import plan_rows
from hetero_moe.cli.flags import ModelChoice, with_flags
from hetero_moe.cli.serve_line import OTHER_FILE, serve_line
from hetero_moe.convert.estimate import Estimate, bare_config, open_or_estimate
from hetero_moe.convert.rehearsal import open_rehearsal
from hetero_moe.devices.select import CARDS, check_device, open_device
from hetero_moe.errors import InputError
from hetero_moe.experts.shared_memory import SharedTiles
from hetero_moe.host.disk_speed import read_rate
from hetero_moe.host.threads import plan_threads, start_kernels
from hetero_moe.host.topology import Host
from hetero_moe.hubs.model import described
from hetero_moe.hubs.servable import Servable
from hetero_moe.options import EngineOptions, MadeType, ServeOptions
from hetero_moe.planning.catalog import Suggestion, suggestions
from hetero_moe.planning.ceilings import Ceilings, measure_ceilings
from hetero_moe.planning.footprint import host_weights
from hetero_moe.planning.hardware import Hardware, read_hardware
from hetero_moe.planning.machine import USUAL_CARD_GB_S, USUAL_DISK_GB_S, this_machine
from hetero_moe.planning.place_weights import place
from hetero_moe.planning.plan import Plan
from hetero_moe.planning.planner import Planner
from hetero_moe.planning.remedies import Remedy, for_agent, remedies
from hetero_moe.planning.speeds import (
    describe_paging,
)
from hetero_moe.serving.served_model import load_text

_MOST_SUGGESTIONS = 5
_ESTIMATES = "Working memory and speeds are estimates. `hetero-moe bench` measures speeds, from a config alone."


@with_flags
def plan(
    model: ModelChoice,
    options: ServeOptions,
    hardware: Annotated[
        Path | None, Option(help="A file like those in configs/hardware, or the name of one. Default: this machine.")
    ] = None,
) -> None:
    """List the best models for a machine, or say whether one fits and how fast it could be. It takes serve's flags.
    MODEL may be just a config.json."""
    options.check()
    if not hardware:
        check_device(options)
    described_machine = read_hardware(hardware) if hardware else None
    if model.is_given:
        _plan_model(model.name, options, described_machine, hardware)
    else:
        _list_models(options, described_machine)


def _list_models(options: ServeOptions, hardware: Hardware | None) -> None:
    for name in (
        "expert_type",
        "quantization",
        "hf_overrides",
        "rope_scaling",
        "mmproj",
        "draft_model",
        "expert_cache",
    ):
        if getattr(options, name) != ServeOptions.model_fields[name].default:
            raise InputError(f"--{name.replace('_', '-')} is about one model, so name that model")
    planner, ceilings = _other_machine(hardware, options) if hardware else _this_machine(options)
    if not hardware:
        ceilings = replace(ceilings, disk_bytes_per_s=1e9 * USUAL_DISK_GB_S)
    card_gb_s = hardware.card_read_gb_s if hardware else USUAL_CARD_GB_S
    machine = planner.machine
    card = f"a card with {machine.card[0] / 1e9:,.0f} GB" if machine.card else "no card"
    memory = f"{machine.available / 1e9:,.0f} GB of free memory at {ceilings.read_bytes_per_s / 1e9:,.0f} GB/s"
    found = list(islice(suggestions(planner, options, ceilings, card_gb_s), _MOST_SUGGESTIONS))
    if not found:
        raise InputError(f"none of the models that we list fits {memory}, and {card}, with these flags")
    print(f"For {memory}, and {card}. The most capable come first.")
    for suggestion in found:
        print(f"\n  {serve_line(suggestion.download.name, suggestion.changes)}\n    {_summary(suggestion)}")
        if suggestion.plan.is_paged:
            print(f"    {describe_paging(suggestion.plan, ceilings.disk_bytes_per_s)}")
    print("\nSpeeds are modelled, not measured. Fewer bits cost quality, which `hetero-moe eval` measures.")
    print("`hetero-moe plan MODEL` checks the real files' headers, and downloads no weights.")


def _summary(suggestion: Suggestion) -> str:
    prefill = f" and prefill {suggestion.prefill:,.0f}" if suggestion.prefill else ""
    return (
        f"{suggestion.download.gb:g} GB download, {suggestion.expert_bits:.1f}-bit experts, "
        f"context {suggestion.context:,}; likely decode {suggestion.decode:,.0f}{prefill} tokens/s"
    )


def _plan_model(name: str, options: ServeOptions, hardware: Hardware | None, hardware_path: Path | None) -> None:
    if is_rehearsal := options.load_format == "dummy":
        options = options.for_rehearsal()
    with described(name, options, options.looks_for_mmproj) as path:
        estimate = Estimate(open_rehearsal(path, options)) if is_rehearsal else open_or_estimate(path, options)
        lacks_weights = not is_rehearsal and bare_config(path) is not None
        if options.chat_template or options.tokenizer:  # only to refuse what `serve` would
            rehearsal = options if is_rehearsal or lacks_weights else None
            load_text(options, Servable(estimate.checkpoint.path, rehearsal=rehearsal))
    checkpoint = for_speculation(estimate.checkpoint, options)
    if options.quantization == "none" and checkpoint.files and not checkpoint.kind.is_float:
        raise InputError(f"--quantization none needs a float checkpoint, but {name} is {checkpoint.kind}")
    can_quantize = bool(estimate.source_bytes) or options.quantization == "none" or is_rehearsal
    is_type_made = is_rehearsal or (can_quantize and options.expert_type in get_args(MadeType))
    needs_other_file = bool(options.expert_type) and not is_type_made

    planner, ceilings = _other_machine(hardware, options) if hardware else _this_machine(options, checkpoint)
    options = planner.with_defaults(checkpoint, options)
    result = planner.plan_of(checkpoint, options)
    if result.is_paged and not hardware:
        ceilings = replace(ceilings, disk_bytes_per_s=read_rate(checkpoint.largest_file_here))
    card_gb_s = hardware.card_read_gb_s if hardware else USUAL_CARD_GB_S

    def line(remedy: Remedy) -> str:
        # A remedy's own type replaces the one that was asked for, and is made from the weights that were named.
        if remedy.file_type or (needs_other_file and "expert_type" not in remedy.changes):
            return serve_line(OTHER_FILE, remedy.changes, has_own_types=True)
        return serve_line(OTHER_FILE if lacks_weights else name, remedy.changes)

    rows = [
        *plan_rows.model_rows(checkpoint, options, hardware_path),
        *plan_rows.disk_rows(estimate, bool(estimate.source_bytes) and not needs_other_file),
        *plan_rows.memory_rows(result),
        *plan_rows.int8_cache_rows(planner, checkpoint, options, result),
        *(plan_rows.paging_rows(result, ceilings) if result.is_paged and not result.refusal else ()),
        *plan_rows.speed_rows(result, ceilings, card_gb_s, options.max_num_batched_tokens),
        *(plan_rows.spare_room_rows(result, planner.card, options) if planner.card else ()),
    ]
    for label, remedy in _advice(planner, checkpoint, options, result, can_quantize):
        context = "" if "max_model_len" in remedy.changes else f", at a context of {remedy.plan.max_model_len:,}"
        rows += [(label, f"with {remedy.what}{context}:"), ("", line(remedy))]
    for label, text in rows:
        print(f"{label + ':' if label else '':16}{text}")
    print(f"\n{_ESTIMATES}")
    if needs_other_file:
        print(f"These weights cannot be made {options.expert_type} here. {OTHER_FILE} is a download with such experts.")
    elif lacks_weights:
        print(f"This is only a config. {OTHER_FILE} is the model's folder or its hub id.")
    if result.refusal:
        raise InputError(f"it does not fit: {result.refusal}")
    print(f"\n{line(Remedy({}, result))}")


def _advice(
    planner: Planner, checkpoint: Checkpoint, options: EngineOptions, result: Plan, can_quantize: bool
) -> Iterator[tuple[str, Remedy]]:
    """Each remedy, with what it is for."""
    if result.refusal or (result.is_paged and not options.expert_memory_gb):
        label = "it would fit" if result.refusal else "all in memory"
        yield from ((label, remedy) for remedy in remedies(planner, checkpoint, options, can_quantize))
    if not result.refusal and (remedy := for_agent(planner, checkpoint, options, result)) and remedy.changes:
        yield "for an agent", remedy


def _other_machine(hardware: Hardware, options: EngineOptions) -> tuple[Planner, Ceilings]:
    machine = hardware.machine()
    kind = hardware.card if options.device == "auto" else options.device
    if options.device in ("npu", "cuda") and not machine.card:
        raise InputError(f"--device {options.device}: that hardware has no card_memory_gb")
    card = CARDS.get(kind) if machine.card else None
    planner = Planner(options.first_rank(), card, machine if card else replace(machine, card=None), start_kernels(1))
    int8_gmac_s = hardware.int8_gmac_s or math.inf
    return planner, Ceilings(1e9 * hardware.read_gb_s, 1e9 * int8_gmac_s, 1e9 * hardware.disk_read_gb_s)


def _this_machine(options: EngineOptions, checkpoint: Checkpoint | None = None) -> tuple[Planner, Ceilings]:
    host = Host.current()  # before the device narrows this thread's CPUs
    parallel = options.first_rank()
    device = open_device(options, parallel, options.rules)
    cached_bytes = 0
    if checkpoint and options.expert_cache:
        own = host_weights(
            shard(place(checkpoint, options, parallel, device.card, device.context), parallel), device.card
        )
        cached_bytes = SharedTiles(options.expert_cache, device.context, checkpoint.cache_key(), own).provided_bytes
    threads = plan_threads(host, options.threads, options.numa_nodes, device.card is not None, parallel)
    machine = this_machine(host, threads, device.card_memory(), cached_bytes)
    ceilings = measure_ceilings(device.context, host.available_bytes() // 4)
    return Planner(parallel, device.card, machine, device.context), ceilings
