"""At start, each fused op is compared by value with its unfused form, at the model's own sizes, on random inputs.

That is what makes kernels that have never met this card safe as a default. A trial loads the op and runs it, and
`OpChoices.check` calls it under both choices. An op that has no `load_` is tried at its first call, which comes before
any capture. Caches are scratch copies.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hetero_moe.devices.caches import KvCache, KvLayout, StateCache
from hetero_moe.devices.card.companions import token_scales_of
from hetero_moe.devices.card.int8_rows import as_stored, as_values, width_of
from hetero_moe.devices.card.linear import Form
from hetero_moe.devices.card.ops import CardOps
from hetero_moe.devices.card.runtime import upload
from hetero_moe.devices.card.states import FIRST_SLOT, new_state_cache
from hetero_moe.devices.card.trial_steps import last_tokens
from hetero_moe.devices.latent import AbsorbedLatentAttention
from hetero_moe.devices.ops import (
    Attended,
    Attention,
    DeltaHeads,
    Indexer,
    LatentCore,
    LatentWeights,
    Norm,
    Routing,
    Sinkhorn,
    Swiglu,
)
from hetero_moe.devices.step import PAGE_SIZE, Step, pages_for
from hetero_moe.weights.tensor import Floats
from hetero_moe.weights.weight import Weight

_ROWS = 3  # of a trial's inputs
_CONTEXT = 2 * PAGE_SIZE  # whose last token ends a group of any size
_PROMPT = 70  # more than one of the delta rule's chunks
_CHOICE_TOLERANCE = 0.15  # rounding may sway about one of a hundred choices


def _random(*shape: int, dtype: torch.dtype, seed: int = 0) -> Tensor:
    return upload(np.random.default_rng(seed).standard_normal(shape, np.float32), dtype)


def _like(x: Tensor, seed: int) -> Tensor:
    return _random(_ROWS, *x.shape[1:], dtype=x.dtype, seed=seed)


def _angles(tokens: int, rotary_dim: int, dtype: torch.dtype) -> Tensor:
    radians = np.random.default_rng(0).uniform(0, 2 * np.pi, (tokens, rotary_dim // 2))
    return upload(np.tile([np.cos(radians), np.sin(radians)], 2), dtype)


def _some_rows(layout: KvLayout, tokens: int) -> Tensor | None:
    """As an indexer might choose them, if the cache has one."""
    rows = [*range(1, _CONTEXT // layout.group - _ROWS, 3), -1, -1]
    return upload(np.array([rows] * tokens, np.int32)) if layout.is_sparse else None


def _scratch(cache: KvCache, length: int) -> KvCache:
    tensors = []
    for seed, tensor in enumerate(cache.memory, 100):
        dtype = torch.float16 if tensor.dtype is torch.int8 else tensor.dtype
        rows = _random(pages_for(length), tensor.shape[1], width_of(tensor), dtype=dtype, seed=seed)
        tensors.append(as_stored(rows, tensor.dtype))
    return replace(cache, memory=tensors)


def _scratch_state(cache: StateCache) -> StateCache:
    scratch = new_state_cache(cache.layout, slots=1, logs=0)
    scratch.slots[FIRST_SLOT].copy_(_random(cache.layout.values, dtype=torch.float32, seed=100))
    return scratch


def _as_floats(x: Tensor, form: Form) -> Tensor:
    """On the host: the values that a matmul of that form would take x for."""
    values = x.contiguous().cpu().float()
    if x.dtype is torch.int8:
        return values - form.input_offset if form.input_scale else values * token_scales_of(x).cpu()[:, None]
    if form.input_scale:
        return form.rounded_steps(values)
    return values


def _by_id(ids: Tensor, values: Tensor, count: int) -> Tensor:
    """On the host: each row's values at their ids, so that their order does not matter. An id of -1 is none."""
    places = ids.contiguous().cpu().long() + 1
    return torch.zeros(len(ids), 1 + count).scatter(1, places, values.cpu().float().expand(places.shape))[:, 1:]


class CheckedOps(CardOps):
    def _activations(self, width: int, seed: int = 0, rows: int = _ROWS) -> Tensor:
        return _random(rows, width, dtype=self._choices.dtype, seed=seed)

    def _checked_call(self, op: Callable[..., Tensor], *arguments: Any, with_angles: bool = False) -> Tensor:
        """For an op of tensors that have a row for each token. If it is `with_angles`, they come second."""
        token_axes = [1 if with_angles and number == 1 else 0 for number in range(len(arguments))]
        sizes = [
            each.shape[axis + 1 :] if isinstance(each, Tensor) else each
            for each, axis in zip(arguments, token_axes, strict=True)
        ]

        def trial() -> list[Tensor]:
            inputs = [_like(each, seed) if isinstance(each, Tensor) else each for seed, each in enumerate(arguments)]
            if with_angles:
                inputs[1] = _angles(_ROWS, arguments[1].shape[2], arguments[1].dtype)
            return [op(*inputs)]

        self._choices.check((op.__name__, *sizes), trial)
        return op(*arguments)

    def rotate(self, x: Tensor, angles: Tensor, head_dim: int, interleaved: bool = False) -> Tensor:
        return self._checked_call(super().rotate, x, angles, head_dim, interleaved, with_angles=True)

    def rotate_end(self, x: Tensor, angles: Tensor, head_dim: int, backwards: bool = False) -> Tensor:
        return self._checked_call(super().rotate_end, x, angles, head_dim, backwards, with_angles=True)

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        return self._checked_call(super().sigmoid_gate, x, gate)

    def scaled_sigmoid(self, x: Tensor, gain: float, offset: float = 0, factor: float = 1) -> Tensor:
        return self._checked_call(super().scaled_sigmoid, x, gain, offset, factor)

    def scaled_silu(self, x: Tensor, factor: float) -> Tensor:
        return self._checked_call(super().scaled_silu, x, factor)

    def gated_mean(self, x: Tensor, gates: Tensor, width: int) -> Tensor:
        return self._checked_call(super().gated_mean, x, gates, width)

    def write_streams(self, output: Tensor, x: Tensor, shares: Tensor, mixing: Tensor | None = None) -> Tensor:
        return self._checked_call(super().write_streams, output, x, shares, mixing)

    def load_sinkhorn_read(
        self, rule: Sinkhorn, factors: Floats, biases: Floats
    ) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]:
        load = super().load_sinkhorn_read

        def trial() -> Sequence[Tensor]:
            logits = _random(_ROWS, len(factors), dtype=torch.float32)
            return load(rule, factors, biases)(logits, self._activations(rule.streams * rule.width))

        self._choices.check(rule, trial)
        return load(rule, factors, biases)

    def load_norm(self, weight: Weight, epsilon: float, readers: Sequence[Weight] = ()) -> Norm[Tensor]:
        load = super().load_norm
        form = self._linears.input_form(readers)

        def trial() -> list[Tensor]:
            norm = load(weight, epsilon, readers)
            x = self._activations(weight.size)
            normed, total = norm.after_adding(x, self._activations(weight.size, seed=1))
            return [_as_floats(norm(x), form), _as_floats(normed, form), total]

        self._choices.check(("norm", weight.size, "bias" in weight.tensors, form.kind), trial)
        return load(weight, epsilon, readers)

    def load_grouped_norm(self, weight: Weight, width: int, epsilon: float) -> Callable[[Tensor], Tensor]:
        load = super().load_grouped_norm
        key = "grouped norm", weight.size, width
        self._choices.check(key, lambda: [load(weight, width, epsilon)(self._activations(weight.size))])
        return load(weight, width, epsilon)

    def load_gated_norm(self, weight: Weight, epsilon: float) -> Callable[[Tensor, Tensor], Tensor]:
        load = super().load_gated_norm

        def trial() -> list[Tensor]:
            x, gate = (self._activations(2 * weight.size, seed) for seed in range(2))
            return [load(weight, epsilon)(x, gate)]

        self._choices.check(("gated norm", weight.size), trial)
        return load(weight, epsilon)

    def _load_activation(self, form: Swiglu, width: int, wanted: Form) -> Callable[[Tensor], Tensor]:
        load = super()._load_activation

        def trial() -> list[Tensor]:
            both = self._activations(2 * width) * min(form.limit, 2)  # so that a limit is reached
            result = load(form, width, wanted)(both)
            return [_as_floats(result, wanted) if wanted.is_dynamic else result]

        self._choices.check((form, width, wanted.kind), trial)
        return load(form, width, wanted)

    def load_routing(
        self, rule: Routing, experts: int, bias: Weight | None
    ) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
        load = super().load_routing

        def trial() -> list[Tensor]:
            ids, weights = load(rule, experts, bias)(_random(_ROWS, experts, dtype=torch.float32))
            return [_by_id(ids, weights, experts)]

        self._choices.check((rule, experts, bias is None), trial)
        return load(rule, experts, bias)

    def load_attention(self, cache: KvCache, heads: int, scale: float) -> Attention[Tensor]:
        load = super().load_attention
        layout = cache.layout

        def trial() -> list[Tensor]:
            scratch = _scratch(cache, _CONTEXT)
            attention = load(scratch, heads, layout.key_dim**-0.5)
            results: list[Tensor] = []
            for tokens in (_ROWS, 1):  # the end of a prompt, and decode
                step = last_tokens(_CONTEXT, tokens)
                widths = layout.heads * layout.key_dim, layout.heads * layout.value_dim, heads * layout.key_dim
                keys, values, queries = (self._activations(width, seed, tokens) for seed, width in enumerate(widths))
                attention.store(keys, values, step)
                chosen = _some_rows(layout, tokens)
                if layout.window or layout.group > 1:
                    results += attention.attend_in_part(queries, step, chosen)
                else:
                    results.append(attention.attend(queries, step, chosen))
            return results + [as_values(tensor[0, -_ROWS:], torch.float32) for tensor in scratch.memory]

        self._choices.check((layout, heads), trial)
        return load(cache, heads, scale)

    def load_fused_latent_attention(
        self, cache: KvCache, weights: LatentWeights, scale: float
    ) -> LatentCore[Tensor] | None:
        load = super().load_fused_latent_attention
        heads, latent_dim, nope_dim = weights.key_up.main.shape
        rope_dim = cache.layout.key_dim - latent_dim
        # The two forms keep a norm's bias in different places, so they would read a scratch cache differently.
        unbiased = replace(weights, norm=replace(weights.norm, tensors={"weight": weights.norm.main}))

        def trial() -> list[Tensor]:
            scratch = _scratch(cache, _CONTEXT)
            core = load(scratch, unbiased, scale) or AbsorbedLatentAttention(self, scratch, unbiased, scale)
            results = []
            for tokens in (_ROWS, 1) if cache.layout.is_sparse else (_CONTEXT, _ROWS, 1):  # a whole prompt is expanded
                step = last_tokens(_CONTEXT, tokens)
                angles = _angles(tokens, rope_dim, self._choices.dtype)
                core.store(self._activations(cache.layout.key_dim, 0, tokens), angles, step)
                queries = self._activations(heads * (nope_dim + rope_dim), 1, tokens)
                results.append(core.attend(queries, angles, step, _some_rows(cache.layout, tokens)))
            return results

        self._choices.check(("latent", cache.layout, heads, nope_dim), trial)
        return load(cache, weights, scale)

    def load_attention_merge(self, sinks: Floats) -> Callable[[Sequence[Attended[Tensor]]], Tensor]:
        load = super().load_attention_merge

        def trial() -> list[Tensor]:
            heads = len(sinks)
            parts = [
                Attended(self._activations(heads * 128, seed), _random(_ROWS, heads, dtype=torch.float32, seed=seed))
                for seed in range(2)
            ]
            return [load(sinks)(parts[:1]), load(sinks)(parts)]

        self._choices.check(("merge", len(sinks)), trial)
        return load(sinks)

    def load_indexer(self, cache: KvCache, heads: int, budget: int, expands: bool = False) -> Indexer[Tensor]:
        load = super().load_indexer
        layout = cache.layout
        length = 2 * budget * layout.group + 1

        def trial() -> list[Tensor]:
            indexer = load(_scratch(cache, length), heads, budget, expands)
            step = last_tokens(length, _ROWS)
            indexer.store(self._activations(layout.key_dim), step)
            chosen = indexer.choose(self._activations(heads * layout.key_dim, 1), self._activations(heads, 2), step)
            return [_by_id(chosen, torch.ones(1), length)]

        self._choices.check((layout, heads, budget, expands), trial, _CHOICE_TOLERANCE)
        return load(cache, heads, budget, expands)

    def load_pooling(
        self, cache: KvCache, group: int, biases: Floats | None
    ) -> Callable[[Tensor, Step[Tensor]], Tensor]:
        load = super().load_pooling

        def trial() -> list[Tensor]:
            pool = load(_scratch(cache, _CONTEXT), group, biases)
            return [pool(self._activations(cache.memory[0].shape[-1]), last_tokens(_CONTEXT, _ROWS))[-1]]

        self._choices.check(("pooling", cache.layout, group), trial)
        return load(cache, group, biases)

    def load_causal_conv(self, cache: StateCache, taps: Floats) -> Callable[[Tensor, Step[Tensor]], Tensor]:
        load = super().load_causal_conv

        def trial() -> list[Tensor]:
            scratch = _scratch_state(cache)
            outputs = load(scratch, taps)(self._activations(taps.shape[1], rows=1), last_tokens(_CONTEXT, 1))
            return [outputs, scratch.slots[FIRST_SLOT]]

        self._choices.check(("convolution", taps.shape), trial)
        return load(cache, taps)

    def load_delta_rule(
        self, cache: StateCache, heads: DeltaHeads, rates: Floats, biases: Floats
    ) -> Callable[[Tensor, Tensor, Tensor, Step[Tensor]], Tensor]:
        load = super().load_delta_rule

        def trial() -> list[Tensor]:
            scratch = _scratch_state(cache)
            widths = heads.channels, heads.value_heads, heads.value_heads * heads.decays
            rule = load(scratch, heads, rates, biases)
            results = []
            for tokens in (_PROMPT, 1):
                qkv, b, a = (self._activations(width, seed, tokens) for seed, width in enumerate(widths))
                results += [rule(qkv, b, a, last_tokens(_CONTEXT, tokens)), scratch.slots[FIRST_SLOT].clone()]
            return results

        self._choices.check(heads, trial)
        return load(cache, heads, rates, biases)
