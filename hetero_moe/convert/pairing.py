"""Proving by their values that a W8A8 checkpoint and a GGUF are one model, and undoing what its exporter did.

V3 and R1 share every shape, so shapes prove nothing. And exporters rescale, shift or rotate the hidden state, which
leaves a GGUF's experts with the wrong input. Every such change keeps the product of a layer's norm with the matrices
behind it, so that product is what we compare. Where the norm has changed, the router and the experts get the GGUF's
norm as their own; where the hidden state is rotated, it is turned back before them and forward again after.
"""

import logging
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hetero_moe.checkpoints.checkpoint import Checkpoint
from hetero_moe.checkpoints.huggingface import read_description
from hetero_moe.errors import InputError
from hetero_moe.weights.files import SourceFile
from hetero_moe.weights.formats import safetensors_file
from hetero_moe.weights.layout import adapters
from hetero_moe.weights.tensor import FLOAT_TYPES, Floats, from_array
from hetero_moe.weights.weight import Weight

log = logging.getLogger(__name__)

# Relative distances. Rounding to bfloat16 moves a tensor by 0.0017; smoothing or rotating rounds it several times.
_SAME, _SAME_TRANSFORMED, _SAME_QUANTIZED = 0.0025, 0.006, 0.15
# The mean cosine of quantized rows: over 0.95 for one matrix even in Q2_K, near 0 for unrelated ones.
_ALIKE = 0.85
_SAMPLED_EXPERTS, _SAMPLED_ROWS = 3, 16


def _distance(ours: NDArray[Any], theirs: NDArray[Any]) -> float:
    return float(np.linalg.norm(ours - theirs)) / max(float(np.linalg.norm(theirs)), 1e-30)


def _cosine(ours: Floats, theirs: Floats, axis: int) -> float:
    """Blind to a scale on each row (axis 1) or column (axis 0). Those that are dead in both do not count."""
    sizes = [np.linalg.norm(each.astype(np.float64), axis=axis) for each in (ours, theirs)]
    alive = np.maximum(*sizes) > 1e-2 * np.maximum(*sizes).max() + 1e-5
    cosines = (ours.astype(np.float64) * theirs).sum(axis) / np.maximum(sizes[0] * sizes[1], 1e-300)
    return float(cosines[alive].mean()) if alive.any() or np.isnan(cosines).any() else 1


def _rotation(dense: Checkpoint) -> Floats | None:
    """R, where the checkpoint's hidden state is the original one times R."""
    path, hidden = dense.path / "optional" / "quarot.safetensors", dense.config.hidden_size
    if not path.exists():
        description = read_description(dense.path)
        if description.get("is_rot_used") or "quarot" in str(description.get("optional")):
            raise InputError(
                f"{dense.path} is rotated (QuaRot), and without {path} a GGUF's experts cannot be fitted to it; "
                "fetch that file, use an unrotated export, or serve this checkpoint as it is, with its own experts"
            )
        return None
    tensor = safetensors_file.read_file(SourceFile.pin(path)).get("global_rotation")
    if tensor is None or tensor.type not in FLOAT_TYPES or tensor.shape != (hidden, hidden):
        raise InputError(f"{path} has no global_rotation of {hidden} x {hidden} floats")
    rotation = tensor.floats()
    probe = np.random.default_rng(0).standard_normal((4, hidden), np.float32)
    if not _distance(probe @ rotation @ rotation.T, probe) <= 2 * _SAME_TRANSFORMED:
        raise InputError(f"{path}: global_rotation is not a rotation")
    return rotation


def reconcile(dense: Checkpoint, gguf: Checkpoint) -> dict[str, Weight]:
    """Refuses a wrong pair. Returns the weights that the merged folder must add or replace for a right one."""
    config, rotation = dense.config, _rotation(dense)
    extra = {module.name: module for module in adapters(config)}
    changes: dict[str, Weight] = {}
    for layer in filter(config.has_experts, range(config.num_hidden_layers)):
        if _check_layer(dense, gguf, f"blk.{layer}.", rotation):
            name = f"blk.{layer}.ffn_exps_norm"
            changes[name] = Weight(extra[name], gguf.weights[f"blk.{layer}.ffn_norm"].tensors)
            changes[f"blk.{layer}.ffn_gate_inp"] = gguf.weights[f"blk.{layer}.ffn_gate_inp"]
    if rotation is not None:
        log.info(
            "%s is rotated: the hidden state will be turned back around the experts, at some cost in speed", dense.path
        )
        for name, matrix in (("experts_in", rotation), ("experts_out", rotation.T)):
            changes[name] = Weight(extra[name], {"weight": from_array(matrix.astype(np.float16), str(dense.path))})
    elif changes:
        log.info("%s rescales or shifts the experts' input in %d layers: undoing that", dense.path, len(changes) // 2)
    return changes


def _check_layer(dense: Checkpoint, gguf: Checkpoint, layer: str, rotation: Floats | None) -> bool:
    """Returns whether the checkpoint's norm gives another input than the GGUF's experts expect."""

    def both(name: str) -> tuple[Weight, Weight]:
        return dense.weights[layer + name], gguf.weights[layer + name]

    def refuse(name: str, evidence: str) -> InputError:
        return InputError(
            f"{dense.path} and {gguf.path} are not the same model: the values of {layer}{name} differ ({evidence}), "
            "and no smoothing or shipped rotation explains it. Take both from one release (V3, R1 and their updates "
            "share every shape), or serve either as it is"
        )

    our_norm, their_norm = (each.main.floats() for each in both("ffn_norm"))
    shift = dense.weights[layer + "ffn_norm"].bias()
    changed = rotation is not None or _distance(our_norm, their_norm) > _SAME

    def behind_the_norm(name: str, start: int, stop: int) -> tuple[Floats, Floats]:
        ours, theirs = (each.dequantized(start, stop) for each in both(name))
        return ours * our_norm, theirs * their_norm if rotation is None else theirs * their_norm @ rotation

    experts = dense.config.num_experts
    exact = all(each.main.type in FLOAT_TYPES for each in both("ffn_gate_inp"))
    limit = _SAME_QUANTIZED if not exact else _SAME_TRANSFORMED if changed else _SAME
    if not (distance := _distance(*behind_the_norm("ffn_gate_inp", 0, experts))) <= limit:
        raise refuse("ffn_gate_inp and its norm", f"by {distance:.1%}")
    if layer + "exp_probs_b" in dense.weights:
        distance = _distance(*(each.main.floats() for each in both("exp_probs_b")))
        if not distance <= 2 * _SAME:
            raise refuse("exp_probs_b", f"by {distance:.1%}")

    for expert in np.linspace(0, experts - 1, _SAMPLED_EXPERTS, dtype=int).tolist():
        first = expert * dense.config.expert_size
        cosines = {
            name: _cosine(*behind_the_norm(name, first, first + _SAMPLED_ROWS), 1)
            for name in ("ffn_gate_exps", "ffn_up_exps")
        }
        if rotation is None:  # it would mix all of this matrix's rows
            first = expert * dense.config.hidden_size
            ours, theirs = (each.dequantized(first, first + _SAMPLED_ROWS) for each in both("ffn_down_exps"))
            cosines["ffn_down_exps"] = _cosine(ours, theirs, 0)
        for name, cosine in cosines.items():
            if not cosine >= _ALIKE:
                raise refuse(name, f"expert {expert}'s rows have a cosine of {cosine:.2f}")
    return changed or (shift is not None and bool(shift.any()))
