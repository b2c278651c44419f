"""A GGUF as a checkpoint."""

from pathlib import Path

import numpy as np

from hetero_moe.weights.checkpoint import Checkpoint, Inventory, Kind
from hetero_moe.weights.config import config_from_gguf
from hetero_moe.weights.gguf_file import read_gguf
from hetero_moe.weights.layout import modules
from hetero_moe.weights.tensor import Tensor, mapped, reordered
from hetero_moe.weights.weight import Weight


def open_gguf(path: Path) -> Checkpoint:
    gguf = read_gguf(path)
    path = gguf.files[0]
    config = config_from_gguf(gguf.metadata, {name: tensor.shape for name, tensor in gguf.tensors.items()}, path)
    inventory = Inventory(path, gguf.tensors)
    weights = inventory.assemble(modules(config), lambda module: inventory.take(module.name))
    for name, weight in weights.items():
        if name.endswith((".attn_q", ".attn_k")):
            parts = {suffix: _rotary_halves(tensor, config.head_dim) for suffix, tensor in weight.tensors.items()}
            weights[name] = Weight(weight.module, parts)
    return Checkpoint(Kind.GGUF, path, gguf.files, config, weights)


def _rotary_halves(tensor: Tensor, head_dim: int) -> Tensor:
    """llama.cpp's converter puts values that turn together side by side. This sets them half a head apart again."""
    order = np.arange(tensor.shape[0]).reshape(-1, head_dim // 2, 2).swapaxes(1, 2).reshape(-1)
    if len(tensor.shape) == 2:
        return reordered(tensor, order)
    return mapped(tensor, tensor.type, tensor.cols, lambda row: row.reshape(len(order), -1)[order].reshape(1, -1))
