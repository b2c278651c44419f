"""Which of the CPU's expert layers would fit in the cards' spare memory."""

from collections import Counter
from typing import NamedTuple

from hetero_moe.devices.card.traits import Card
from hetero_moe.devices.step import pages_for
from hetero_moe.options import EngineOptions
from hetero_moe.planning.plan import HOT_EXPERTS, STREAMING, Plan
from hetero_moe.weights.params import Role

_EXPERTS_WORKING_BYTES = 1 << 30  # about what experts on a card add to its working memory


class SpareRoom(NamedTuple):
    fitting_layers: list[int]
    host_layers: int
    kv_tokens: int  # that are left room for


def spare_room(plan: Plan, card: Card, options: EngineOptions) -> SpareRoom | None:
    """After a KV cache of the size asked for, or else of one context. None if there is nothing to move."""
    if not (plan.card and plan.footprint.offload and plan.pages):
        return None
    layer_bytes: Counter[int | None] = Counter()
    for weight in plan.footprint.on_host:
        if weight.param.role is Role.EXPERTS:
            layer_bytes[weight.param.layer] += card.held_bytes(weight)
    experts, stages = plan.footprint.offload.experts, options.pipeline_parallel_size
    experts_a_card = -(-experts // options.tensor_parallel_size)
    bytes_a_card = max(layer_bytes.values()) / experts * experts_a_card

    kv_tokens = options.kv_cache_tokens or plan.max_model_len
    spare = plan.card.spare + plan.card.parts.get(STREAMING, 0)  # streaming would give way
    if options.device_experts == "auto":
        spare += plan.card.parts.get(HOT_EXPERTS, 0)
    spare -= pages_for(kv_tokens) * plan.footprint.page_bytes + _EXPERTS_WORKING_BYTES
    layers_a_stage = max(0, int(spare // bytes_a_card))
    fitting = []
    for own in plan.checkpoint.spec.stages(stages):
        fitting += [layer for layer in own if layer in layer_bytes][:layers_a_stage]
    return SpareRoom(fitting, len(layer_bytes), kv_tokens)
