"""Joining a GGUF's routed experts with the rest of a W8A8 checkpoint."""

from pathlib import Path

import numpy as np

from hetero_moe.errors import InputError
from hetero_moe.weights.checkpoint import Checkpoint, Kind
from hetero_moe.weights.layout import Role
from hetero_moe.weights.merged import write_merged
from hetero_moe.weights.output import Progress
from hetero_moe.weights.tensor import FLOAT_TYPES

# Rounding to bfloat16 moves a value by at most 0.4%.
_SAME_WITHIN = 0.005


def merge(dense: Checkpoint, gguf: Checkpoint, folder: Path, progress: Progress) -> None:
    if dense.kind not in (Kind.W8A8, Kind.FLOAT):
        raise InputError(f"--safetensors needs a W8A8 checkpoint, but {dense.path} is {dense.kind}")
    if gguf.kind is not Kind.GGUF:
        raise InputError(f"--gguf needs a GGUF, but {gguf.path} is {gguf.kind}")
    _check_pair(dense, gguf)
    weights = [gguf.weights[name] if each.module.role is Role.EXPERTS else each for name, each in dense.weights.items()]
    write_merged(folder, weights, [dense, gguf], "merge", progress)


def _check_pair(dense: Checkpoint, gguf: Checkpoint) -> None:
    """The GGUF's experts must be fed what they were trained on: the same norm before them, and the same router."""
    different = f"{dense.path} and {gguf.path} are not the same model"
    for field in ("model_type", "num_hidden_layers", "hidden_size", "intermediate_size", "num_local_experts"):
        if (ours := getattr(dense.config, field)) != (theirs := getattr(gguf.config, field)):
            raise InputError(f"{different}: {field} is {ours} in one and {theirs} in the other")
    for name, weight in dense.weights.items():
        if not name.endswith((".ffn_norm", ".ffn_gate_inp")):
            continue
        if (bias := weight.bias()) is not None and bias.any():
            raise InputError(
                f"{weight.tensors['bias'].origin} shifts the experts' input, which the GGUF's do not expect"
            )
        if weight.main.type in FLOAT_TYPES and gguf.weights[name].main.type in FLOAT_TYPES:
            ours, theirs = weight.main.floats(), gguf.weights[name].main.floats()
            if not np.linalg.norm(ours - theirs) <= _SAME_WITHIN * np.linalg.norm(theirs):
                raise InputError(f"{different}, or one is smoothed or rotated: the values of {name} differ")
