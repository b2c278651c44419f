"""One rank's share of a checkpoint. It is a checkpoint itself, so loading and planning need know no more.

A projection into heads or into an MLP's width is cut by rows. The one that follows is cut by columns, and so gives a
partial sum, which the model adds up across the ranks. All else in a stage is on each of its ranks.
"""

import logging
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from hetero_moe.checkpoints.checkpoint import Checkpoint
from hetero_moe.errors import InputError
from hetero_moe.placement.parallel import Parallel, share
from hetero_moe.weights.config import ModelConfig
from hetero_moe.weights.layout import Role
from hetero_moe.weights.tensor import BLOCKS, Bytes, Tensor, as_column, column_range, reordered, row_range
from hetero_moe.weights.weight import Weight

log = logging.getLogger(__name__)

_BY_ROWS = {"attn_q", "attn_q_b", "attn_kv_b", "attn_k_b", "attn_v_b"}
_BY_ROWS |= {"ffn_gate", "ffn_up", "ffn_gate_shexp", "ffn_up_shexp"}
_BY_COLUMNS = {"attn_output", "ffn_down", "ffn_down_shexp"}
_WITH_EXPERTS = {"ffn_gate_inp", "exp_probs_b", "ffn_exps_norm", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"}
_GRAIN = 32  # of a W8A8 row


def check_cut(config: ModelConfig, parallel: Parallel) -> None:
    ranks, heads, kv_heads = parallel.tensor, config.num_attention_heads, config.num_key_value_heads
    flag, layers = f"--tensor-parallel-size {ranks}", range(config.num_hidden_layers)
    if parallel.pipeline > len(layers):
        raise InputError(f"--pipeline-parallel-size {parallel.pipeline}: the model has only {len(layers)} layers")
    if heads % ranks:
        raise InputError(f"{flag} does not divide the model's {heads} attention heads")
    if not config.kv_lora_rank and kv_heads % ranks and ranks % kv_heads:
        raise InputError(f"{flag} neither divides the model's {kv_heads} KV heads nor is a multiple of them")
    widths = {
        "attention output": heads * (config.v_head_dim or config.head_dim),
        "dense MLP": config.intermediate_size * (not all(map(config.has_experts, layers))),
        "shared expert": config.shared_size,
    }
    for what, width in widths.items():
        if ranks > 1 and width % (_GRAIN * ranks):
            raise InputError(f"{flag} does not cut the {what}, {width} wide, into multiples of {_GRAIN}")


def shard(checkpoint: Checkpoint, parallel: Parallel, hosted: Collection[str]) -> Checkpoint:
    """Experts that are `hosted` stay whole, on their stage's first rank. Others are dealt out."""
    if parallel.size == 1:
        return checkpoint
    config, ranks = checkpoint.config, parallel.tensor
    check_cut(config, parallel)
    layers, weights = [*parallel.layers(config.num_hidden_layers)], {}
    if drafts := checkpoint.runs_mtp and parallel.is_last_stage:
        layers.append(config.num_hidden_layers)
    for name, weight in checkpoint.with_own_head().weights.items():
        layer, kind = weight.module.layer, name.rpartition(".")[2]
        if layer is not None:
            is_here = layer in layers and not (
                parallel.slice and kind in _WITH_EXPERTS and f"blk.{layer}.ffn_up_exps" in hosted
            )
        elif name == "token_embd":
            is_here = (parallel.stage == 0 or drafts) and parallel.slice == 0
        else:
            is_here = parallel.is_last_stage or not name.startswith("output")
        if is_here:
            is_whole = ranks == 1 or (weight.module.role is Role.EXPERTS and name in hosted)
            weights[name] = weight if is_whole else _cut(weight, kind, config, parallel)
    heads = {name: max(1, getattr(config, name) // ranks) for name in ("num_attention_heads", "num_key_value_heads")}
    return replace(checkpoint, config=config.model_copy(update=heads), weights=weights, parallel=parallel)


def warn_of_widening(whole: Checkpoint, part: Checkpoint) -> None:
    types = {name: weight.main.type for name, weight in whole.weights.items()}
    if widened := [name for name, weight in part.weights.items() if types.get(name) not in (None, weight.main.type)]:
        log.warning(
            "the cut splits the blocks of %d tensors, such as %s; they are held as F16", len(widened), widened[0]
        )


def _cut(weight: Weight, kind: str, config: ModelConfig, parallel: Parallel) -> Weight:
    index, ranks, length = parallel.slice, parallel.tensor, weight.main.shape[0]
    if kind in _BY_COLUMNS:
        return _columns(weight, share(weight.main.cols, index, ranks))
    if kind in _BY_ROWS:
        return _leading(weight, share(length, index, ranks))
    if kind in ("attn_k", "attn_v"):  # with fewer heads than ranks, neighbours hold the same one
        parts = min(ranks, config.num_key_value_heads)
        return _leading(weight, share(length, index * parts // ranks, parts))
    if kind == "output":  # equal slices, so that they can be gathered
        each = -(-length // ranks)
        return _leading(weight, range(index * each, (index + 1) * each))
    if weight.module.role is Role.EXPERTS:
        if length < ranks:
            raise InputError(f"{length} experts cannot be spread over {ranks} ranks")
        own = share(length, index, ranks)
        part = _leading(weight, own)
        return replace(part, module=replace(part.module, first_expert=own.start, all_experts=length))
    return weight


def _leading(weight: Weight, own: range) -> Weight:
    """A range of the first axis: rows, heads or experts. Past the end, the last is repeated."""
    shape = weight.main.shape

    def cut(suffix: str, tensor: Tensor) -> Tensor:
        if suffix.startswith("input_") and len(shape) == 2:
            return tensor
        if suffix != "weight" and tensor.rows % shape[0]:
            tensor = as_column(tensor)
        each = tensor.rows // shape[0]
        if own.stop <= shape[0]:
            part = row_range(tensor, each * own.start, each * len(own))
        else:
            part = replace(reordered(tensor, np.minimum(own, shape[0] - 1)), shape=(len(own), tensor.cols))
        return replace(part, shape=(len(own), *shape[1:])) if suffix == "weight" else part

    module = replace(weight.module, shape=(len(own), *shape[1:]))
    return Weight(module, {suffix: cut(suffix, tensor) for suffix, tensor in weight.tensors.items()})


def _columns(weight: Weight, own: range) -> Weight:
    """Only the first rank keeps the biases, which must be added once."""
    main, tensors = weight.main, dict(weight.tensors)
    block = BLOCKS[main.type][0]
    if own.start % block or own.stop % block:

        def halves(start: int, stop: int) -> Bytes:
            return weight.dequantized(start, stop)[:, own.start : own.stop].astype(np.float16).view(np.uint8)

        tensors["weight"] = Tensor("F16", (main.rows, len(own)), main.origin, halves)
    else:
        tensors["weight"] = column_range(main, own.start, len(own))
    for suffix in tensors.keys() & {"bias", "quant_bias"} if own.start else ():
        tensors[suffix] = _zeroed(tensors[suffix])
    return Weight(replace(weight.module, shape=(main.rows, len(own))), tensors)


def _zeroed(tensor: Tensor) -> Tensor:
    return replace(tensor, read=lambda start, stop: np.zeros((stop - start, tensor.row_bytes), np.uint8))
