"""Routing on the fused ops, where they take the model's rule."""

import torch_npu
from torch import Tensor

from hetero_moe.devices.card.choices import OpChoices
from hetero_moe.devices.card.routing import Router, to_weights
from hetero_moe.devices.ops import Routing
from hetero_moe.weights.weight import Weight


class FusedRouter(Router):
    def __init__(self, choices: OpChoices, rule: Routing, bias: Weight | None) -> None:
        super().__init__(rule, bias)
        self._choices = choices

    def __call__(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        rule, logits, experts = self._rule, logits.float(), logits.shape[1]
        is_sigmoid = rule.scoring == "sigmoid"
        is_simple = rule.scoring == "softmax" and rule.groups == 1 and self._bias is None
        group_size = experts // rule.groups
        has_op_sizes = group_size > 2 and rule.groups * -(-group_size // 32) * 32 <= 2048  # the op pads each group
        fits = is_simple or (has_op_sizes and (rule.normalize if is_sigmoid else rule.scoring == "softmax"))
        if not self._choices.uses_fused("routing", fits, "this model's groups or scores"):
            return super().__call__(logits)
        if is_simple:
            weights, ids, _ = torch_npu.npu_moe_gating_top_k_softmax(logits, None, rule.k)
        else:
            weights, ids, _ = torch_npu.npu_moe_gating_top_k(
                logits,
                rule.k,
                bias=self._bias,
                k_group=rule.kept_groups,
                group_count=rule.groups,
                group_select_mode=rule.group_votes - 1,
                norm_type=int(is_sigmoid),
                routed_scaling_factor=rule.factor if is_sigmoid else 1.0,
            )
            if is_sigmoid:  # the op normalizes only these
                return ids, weights
        return ids, to_weights(rule, weights)
