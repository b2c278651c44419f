"""Deciding where each weight lives, and in which type."""

import logging
from collections.abc import Iterator
from dataclasses import replace

from hetero_moe import _kernels
from hetero_moe.checkpoints.checkpoint import Checkpoint
from hetero_moe.devices.caches import INT8_BLOCK
from hetero_moe.devices.card.traits import Card
from hetero_moe.errors import InputError
from hetero_moe.models.spec import ModelSpec
from hetero_moe.options import EngineOptions
from hetero_moe.placement.parallel import Parallel
from hetero_moe.placement.rules import Node, Rule, Rules
from hetero_moe.weights.params import Param, Role
from hetero_moe.weights.quantizers import FP8_HELD_AS, narrowed_fp8, to_blocks
from hetero_moe.weights.tensor import FLOAT_TYPES

log = logging.getLogger(__name__)

_RULE_CLASSES = {Role.EMBEDDING: "Embedding", Role.NORM: "RMSNorm", Role.EXPERTS: "Experts"}
_BLOCK_DEPTH = 4  # of a block's path, such as model.layers.0.mlp


def place(
    checkpoint: Checkpoint, options: EngineOptions, parallel: Parallel, card: Card | None, context: _kernels.Context
) -> Checkpoint:
    """The weights as the device will be given them. It reads nothing, and logs each conversion."""
    if options.kv_cache_bits == 8 and (refusal := int8_cache_refusal(checkpoint.spec, card)):
        raise InputError(f"--kv-cache-dtype {options.kv_cache_dtype}: {refusal}")
    checkpoint = replace(checkpoint, spec=checkpoint.spec.model_copy(update={"kv_cache_bits": options.kv_cache_bits}))
    if options.quantization != "none":
        checkpoint = _with_fp8_in_blocks(checkpoint, card, context)
    if card:
        placed = split(checkpoint.with_own_head(), options.rules, parallel)  # a tied head may part from its embedding
        if converted := sum(card.converts(weight) for weight in placed.weights.values() if not weight.on_host):
            log.info("converting %d tensors for the card: projections and experts to int8, others to floats", converted)
        if not checkpoint.is_calibrated:
            return placed
        weights = {name: replace(weight, is_calibrated=True) for name, weight in placed.weights.items()}
        return replace(placed, weights=weights)
    if options.device_experts not in ("auto", 0):
        raise InputError(f"--device-experts {options.device_experts} needs a card, and the device is the CPU")
    if options.device_expert_layers not in ("auto", 0):
        raise InputError(
            f"--device-expert-layers {options.device_expert_layers} needs a card, and the device is the CPU"
        )
    if parallel.tensor > 1:  # the ranks stand for cards: what would be on those is cut among them
        checkpoint = split(checkpoint, options.rules, parallel)
    return _with_quantized_head(checkpoint, context)


def int8_cache_refusal(spec: ModelSpec, card: Card | None) -> str | None:
    if card and not card.has_int8_cache:
        return "Ascend's attention ops do not take an 8-bit cache in the layouts that we use"
    widths = [dim for layout in spec.caches() if layout.value_dim for dim in (layout.key_dim, layout.value_dim)]
    if card and (odd := [width for width in widths if width % INT8_BLOCK]):
        return f"on a GPU it needs heads that are a multiple of {INT8_BLOCK} wide, and this model's are {odd[0]}"
    return None


def _with_fp8_in_blocks(checkpoint: Checkpoint, card: Card | None, context: _kernels.Context) -> Checkpoint:
    roles = (Role.EXPERTS, *card.int8_roles) if card else (Role.EXPERTS, Role.LINEAR, Role.FLOAT_LINEAR)
    if narrowed := narrowed_fp8(context, checkpoint.weights, roles):
        log.info("holding %d FP8 tensors as %s", len(narrowed), FP8_HELD_AS)
    return replace(checkpoint, weights={**checkpoint.weights, **narrowed})


def _with_quantized_head(checkpoint: Checkpoint, context: _kernels.Context) -> Checkpoint:
    """W8A8 checkpoints keep the head in 16 bits, which on a small model is over a quarter of what a token reads."""
    head = checkpoint.head.main
    if not checkpoint.is_quantized or head.type not in FLOAT_TYPES or head.cols % 32:
        return checkpoint
    log.info("holding the %s output head as Q8_0", head.type)
    tensors = {**checkpoint.head.tensors, "weight": to_blocks(context, head, "Q8_0")}
    # An embedding that is tied to it stays so, and is not held a second time.
    quantized = replace(checkpoint.head, tensors=tensors)
    return replace(checkpoint, weights={**checkpoint.weights, quantized.param.name: quantized})


def split(checkpoint: Checkpoint, rules: Rules | None, parallel: Parallel) -> Checkpoint:
    """Marks the weights that stay on the host beside a card. Where no rule says otherwise, those are the routed experts
    and the embedding, as in KTransformers; or with --enable-expert-parallel none, as in vLLM."""
    usual = () if parallel.spreads_experts else (Role.EXPERTS, Role.EMBEDDING)
    weights = dict(checkpoint.weights)
    used_rules: set[Rule] = set()
    immovable: list[str] = []
    for name, weight in checkpoint.weights.items():
        param = weight.param
        if not param.hf_name or param.role in (
            Role.VECTOR,
            Role.INTEGERS,
            Role.TABLE,
        ):  # these are part of the op that reads them
            continue
        on_host = param.role in usual
        if rules and (rule := rules.deciding(list(_lineage(param)))):
            used_rules.add(rule)
            on_host = on_host if rule.on_cpu is None else rule.on_cpu
        if on_host and (param.role is Role.NORM or param.stays_on_card):  # a norm is fused with the residual's sum
            immovable.append(name)
        elif on_host:
            weights[name] = replace(weight, on_host=True)
    if immovable:
        log.warning("norms and attention's inner weights stay on the card, whatever the rules: %s", min(immovable))
    for rule in rules.rules if rules else ():
        if rule.is_ours and rule not in used_rules:
            log.warning("%s: rule %d places nothing in this model", rules and rules.path, rule.number)
    return replace(checkpoint, weights=weights)


def _lineage(param: Param) -> Iterator[Node]:
    """The modules that hold the parameter in transformers, from the outermost to its own."""
    path = param.hf_name
    if param.role is Role.EXPERTS:
        path = path.partition(".{}")[0].removesuffix(".experts") + ".experts"
    parts = path.split(".")
    for depth in range(1, len(parts)):
        if depth < _BLOCK_DEPTH:
            kind = "Container"
        elif depth == _BLOCK_DEPTH and param.block_class:
            kind = param.block_class
        else:
            kind = "MLP"  # such as a shared expert
        yield Node(".".join(parts[:depth]), kind)
    yield Node(path, param.rule_class or _RULE_CLASSES.get(param.role, "Linear"))
