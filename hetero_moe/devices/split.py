"""Applying placement rules to a checkpoint: which weights stay on the host beside an accelerator."""

import logging
from collections.abc import Iterator

from hetero_moe.checkpoints.checkpoint import Checkpoint
from hetero_moe.devices.options import DeviceOptions
from hetero_moe.placement.rules import Node, Rule
from hetero_moe.weights.config import ModelConfig
from hetero_moe.weights.layout import Module, Role

log = logging.getLogger(__name__)

_CLASSES = {Role.EMBEDDING: "Embedding", Role.VECTOR: "RMSNorm", Role.EXPERTS: "Experts"}


def _lineage(config: ModelConfig, module: Module) -> Iterator[Node]:
    """The module as transformers would hold it, after its ancestors."""
    path = module.hf_name
    if module.role is Role.EXPERTS:
        path = path.partition(".{}")[0].removesuffix(".experts") + ".experts"
    parts = path.split(".")
    for depth, part in enumerate(parts[:-1], 1):
        is_moe = depth == 4 and module.layer is not None and config.has_experts(module.layer)
        kind = "Container" if depth < 4 else "Attention" if part == "self_attn" else "MoE" if is_moe else "MLP"
        yield Node(".".join(parts[:depth]), kind)
    # DeepSeek's and GLM's routers are modules of their own; the others' are plain linears.
    is_gate = module.name.endswith("ffn_gate_inp") and config.model_type.startswith(("deepseek", "kimi", "glm"))
    yield Node(path, "MoEGate" if is_gate else _CLASSES.get(module.role, "Linear"))


def on_host(options: DeviceOptions, checkpoint: Checkpoint) -> set[str]:
    """Where no rule says otherwise: the routed experts and the embedding, as in KTransformers; or with
    --enable-expert-parallel nothing, as in vLLM."""
    rules, usual = options.rules, () if options.parallel.spreads_experts else (Role.EXPERTS, Role.EMBEDDING)
    hosted: set[str] = set()
    pinned_to_card: set[str] = set()
    used: set[Rule] = set()
    for name, weight in checkpoint.weights.items():
        module = weight.module
        if not module.hf_name or name.endswith("exp_probs_b"):  # part of the op that uses it
            continue
        if rule := rules and rules.deciding(list(_lineage(checkpoint.config, module))):
            used.add(rule)
        if rule.on_cpu if rule and rule.on_cpu is not None else module.role in usual:
            # These are fused with the residual sum or with attention, whose data is on the card.
            (pinned_to_card if module.role is Role.VECTOR or name.endswith("attn_kv_b") else hosted).add(name)
    if pinned_to_card:
        log.warning("norms, kv_b_proj and the KV cache stay on the card, whatever the rules: %s", min(pinned_to_card))
    for rule in rules.rules if rules else ():
        if rule.is_ours and rule not in used:
            log.warning("%s: rule %d places nothing in this model", rules and rules.path, rule.number)
    return hosted
