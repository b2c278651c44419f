"""Moving whole layers of experts from the host to the cards, when asked or when the host alone is too small."""

import bisect
import itertools
from dataclasses import replace

from hetero_moe.checkpoints.checkpoint import Checkpoint
from hetero_moe.devices.card.traits import Card
from hetero_moe.options import EngineOptions
from hetero_moe.placement.parallel import Parallel, share
from hetero_moe.planning.machine import Machine
from hetero_moe.planning.plan import Plan, make_plan
from hetero_moe.weights.params import Role


def movable_layers(placed: Checkpoint, parallel: Parallel) -> list[int]:
    """The layers whose experts are on the host, in the order in which they move: a pipeline's stages take turns."""
    on_host = {weight.param.layer for weight in placed.experts if weight.on_host}
    stages = (share(placed.spec.num_hidden_layers, stage, parallel.pipeline) for stage in range(parallel.pipeline))
    by_stage = [[layer for layer in own if layer in on_host] for own in stages]
    return [layer for turn in itertools.zip_longest(*by_stage) for layer in turn if layer is not None]


def with_card_layers(placed: Checkpoint, parallel: Parallel, count: int) -> Checkpoint:
    layers = set(movable_layers(placed, parallel)[:count])
    moved = {
        name: replace(weight, on_host=False)
        for name, weight in placed.weights.items()
        if weight.param.role is Role.EXPERTS and weight.param.layer in layers
    }
    return replace(placed, weights={**placed.weights, **moved})


def count_card_layers(
    placed: Checkpoint, options: EngineOptions, parallel: Parallel, card: Card | None, machine: Machine
) -> int:
    """What --device-expert-layers asks for. `auto` moves nothing where rules have the say, nor with an expert cache,
    whose memory the host does not count as available."""
    if not card:
        return 0
    if options.device_expert_layers != "auto":
        return min(options.device_expert_layers, len(movable_layers(placed, parallel)))
    if options.rules or options.expert_cache:
        return 0
    return fewest_card_layers(placed, options, parallel, card, machine) or 0


def fewest_card_layers(
    placed: Checkpoint, options: EngineOptions, parallel: Parallel, card: Card, machine: Machine
) -> int | None:
    """With which the model fits, if there is such a number."""

    def plan(count: int) -> Plan:
        return make_plan(with_card_layers(placed, parallel, count), options, parallel, card, machine)

    if plan(0).fits_host:
        return 0
    counts = range(len(movable_layers(placed, parallel)) + 1)
    fewest = bisect.bisect_left(counts, True, lo=1, key=lambda count: plan(count).fits_host)
    return fewest if fewest in counts and not plan(fewest).refusal else None
