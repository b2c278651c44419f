"""From a router's logits to each token's experts, in plain torch."""

import torch
from torch import Tensor

from hetero_moe.devices.card.runtime import upload
from hetero_moe.devices.ops import Routing
from hetero_moe.weights.weight import Weight


class Router:
    def __init__(self, rule: Routing, bias: Weight | None) -> None:
        self._rule, self._bias = rule, upload(bias.main.floats()) if bias else None

    def __call__(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        rule = self._rule
        scores = logits.float().sigmoid() if rule.sigmoid else logits.float().softmax(-1)
        choice = scores if self._bias is None else scores + self._bias
        choice = choice.view(len(scores), rule.groups, -1)
        if rule.kept_groups < rule.groups:
            votes = choice.topk(rule.group_votes).values.sum(-1)
            is_dropped = torch.ones_like(votes).scatter(1, votes.topk(rule.kept_groups).indices, 0.0)
            choice = choice - 1e30 * is_dropped[..., None]
        ids = choice.view(scores.shape).topk(rule.k).indices
        return ids.int(), self._weighted(scores.gather(1, ids))

    def _weighted(self, scores: Tensor) -> Tensor:
        if self._rule.normalize:
            scores = scores / (scores.sum(-1, keepdim=True) + 1e-20)
        return scores if self._rule.factor == 1 else scores * self._rule.factor
