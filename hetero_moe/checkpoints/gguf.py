"""A GGUF as a checkpoint."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from hetero_moe.checkpoints.checkpoint import Checkpoint, Inventory, Kind
from hetero_moe.errors import InputError
from hetero_moe.weights.config import ModelConfig
from hetero_moe.weights.formats.gguf_file import read_gguf
from hetero_moe.weights.gguf_config import config_from_gguf
from hetero_moe.weights.layout import Module, Role, modules, split_kv_b
from hetero_moe.weights.tensor import Parts, Tensor, column_range, gate_or_up, mapped, reordered, row_range, stacked
from hetero_moe.weights.weight import Weight

_PERMUTED = ("llama", "mixtral", "granitemoe")
_QKV = ("attn_q", "attn_k", "attn_v")
_GATE_UP = ("ffn_gate_exps", "ffn_up_exps")


def our_name(name: str) -> str:
    return name.replace("post_attention_norm.", "ffn_norm.").replace("exp_probs_b.bias", "exp_probs_b.weight")


def open_gguf(path: Path) -> Checkpoint:
    gguf = read_gguf(path)
    config = config_from_gguf(gguf)
    inventory = Inventory(gguf.files[0].path, {our_name(name): tensor for name, tensor in gguf.tensors.items()})
    if config.rope_parameters.divisors:
        inventory.take("rope_freqs")
    weights = [weight for module in modules(config) for weight in find_gguf(inventory, config, module)]
    return inventory.finish(Kind.GGUF, gguf.files, config, weights)


def find_gguf(inventory: Inventory, config: ModelConfig, module: Module) -> Iterator[Weight]:
    name = module.name
    if name.endswith("attn_kv_b") and f"blk.{module.layer}.attn_k_b" in inventory:
        inventory.take_all(lambda each: each == name)  # some files hold both layouts
        yield from (_reshaped(inventory, half) for half in split_kv_b(config, module.layer))
    elif name.endswith("ffn_gate_inp_shexp"):
        yield _reshaped(inventory, module)
    elif (
        module.role is Role.EXPERTS and (stem := name.removesuffix("_exps")) + ".0" in inventory
    ):  # early Mixtral files
        yield Weight(
            module, {"weight": stacked([inventory.take(f"{stem}.{i}")["weight"] for i in range(module.shape[0])])}
        )
    else:
        weight = Weight(module, _own_or_fused(inventory, config, module))
        if config.model_type in _PERMUTED and name.endswith((".attn_q", ".attn_k")):
            weight = Weight(
                module, {key: _rotary_halves(each, config.head_dim) for key, each in weight.tensors.items()}
            )
        yield weight


def _own_or_fused(inventory: Inventory, config: ModelConfig, module: Module) -> Parts:
    """The converter can join q, k and v in one tensor, and the experts' gate and up in another."""
    layer, _, kind = module.name.rpartition(".")
    if module.name in inventory:
        return inventory.take(module.name)
    if kind in _QKV and f"{layer}.attn_qkv" in inventory:
        fused = inventory.take(f"{layer}.attn_qkv")
        return {suffix: _third(each, config, _QKV.index(kind)) for suffix, each in fused.items()}
    if kind in _GATE_UP and f"{layer}.ffn_gate_up_exps" in inventory:
        fused = inventory.take(f"{layer}.ffn_gate_up_exps")
        return {suffix: gate_or_up(each, _GATE_UP.index(kind)) for suffix, each in fused.items()}
    return inventory.take(module.name)


def _third(fused: Tensor, config: ModelConfig, which: int) -> Tensor:
    """The rows of q (0), k (1) or v (2); or those values of their bias."""
    keys = config.num_key_value_heads * config.head_dim
    sizes = config.num_attention_heads * config.head_dim, keys, keys
    if len(fused.shape) > 2 or fused.shape[0] != sum(sizes):
        raise InputError(f"{fused.origin} has the shape {fused.shape}, but q, k and v have {sum(sizes)} rows")
    first, count = sum(sizes[:which]), sizes[which]
    if len(fused.shape) == 2:
        return row_range(fused, first, count)
    return replace(column_range(fused, first, count), shape=(count,))


def _reshaped(inventory: Inventory, module: Module) -> Weight:
    """For tensors whose leading axes some converters flatten or squeeze."""
    parts = inventory.take(module.name)
    tensor = parts["weight"]
    if (tensor.rows, tensor.cols) == (math.prod(module.shape[:-1]), module.shape[-1]):
        tensor = replace(tensor, shape=module.shape)
    return Weight(module, {**parts, "weight": tensor})


def _rotary_halves(tensor: Tensor, head_dim: int) -> Tensor:
    """llama.cpp's converter puts values that turn together side by side. This sets them half a head apart again."""
    order = np.arange(tensor.shape[0]).reshape(-1, head_dim // 2, 2).swapaxes(1, 2).reshape(-1)
    if len(tensor.shape) == 2:
        return reordered(tensor, order)
    return mapped(tensor, tensor.type, tensor.cols, lambda row: row.reshape(len(order), -1)[order].reshape(1, -1))
