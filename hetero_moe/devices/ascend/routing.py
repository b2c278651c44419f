"""Routing on the fused ops, where they take the model's rule."""

import torch_npu
from torch import Tensor

from hetero_moe.devices.card.routing import Router, to_weights
from hetero_moe.devices.ops import Routing
from hetero_moe.weights.weight import Weight


def _is_simple(rule: Routing, has_bias: bool) -> bool:
    return rule.scoring == "softmax" and rule.groups == 1 and not has_bias


def fits(rule: Routing, experts: int, bias: Weight | None) -> bool:
    group_size = experts // rule.groups
    has_op_sizes = group_size > 2 and rule.groups * -(-group_size // 32) * 32 <= 2048  # the op pads each group
    has_op_scores = rule.normalize if rule.scoring == "sigmoid" else rule.scoring == "softmax"
    return _is_simple(rule, bias is not None) or (has_op_sizes and has_op_scores)


class VendorRouter(Router):
    def __call__(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        rule = self._rule
        logits = logits.float()
        is_sigmoid = rule.scoring == "sigmoid"
        if _is_simple(rule, self._bias is not None):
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
