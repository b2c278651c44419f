"""MLA's up-projections in the absorbed form, from either of the layouts that files have."""

import numpy as np

from hetero_moe.checkpoints.checkpoint import Checkpoint
from hetero_moe.weights.layout import split_kv_b
from hetero_moe.weights.tensor import FLOAT_TYPES, Bytes, Tensor, from_array, row_range, stacked
from hetero_moe.weights.weight import Weight


def up_projections(checkpoint: Checkpoint, layer: int) -> tuple[Weight, Weight]:
    """For each head, query to latent and latent to value."""
    for_keys, for_values = split_kv_b(checkpoint.config, layer)
    if for_keys.name in checkpoint.weights:
        return checkpoint.weights[for_keys.name], checkpoint.weights[for_values.name]
    both = checkpoint.weights[f"blk.{layer}.attn_kv_b"]
    heads, latent, key_dim = for_keys.shape
    tensor, per_head = both.main, both.main.rows // heads

    def halves(start: int, stop: int) -> Bytes:
        return both.dequantized(start, stop).astype(np.float16).view(np.uint8)

    # Blocks and int8 scales run along rows, so a quantized matrix can be transposed only as floats.
    floats = tensor if tensor.type in FLOAT_TYPES else Tensor("F16", tensor.shape, tensor.origin, halves)

    def transposed(head: int) -> Tensor:
        def read(start: int, stop: int) -> Bytes:
            rows = floats.read(head * per_head, head * per_head + key_dim).reshape(key_dim, latent, -1)
            return np.ascontiguousarray(rows.swapaxes(0, 1)[start:stop]).reshape(stop - start, -1)

        return Tensor(floats.type, (latent, key_dim), tensor.origin, read)

    source = floats if tensor.type == "I8" else tensor
    values = {"weight": stacked([row_range(source, i * per_head + key_dim, per_head - key_dim) for i in range(heads)])}
    if "bias" in both.tensors:
        # On the keys a bias moves all of a query's scores alike, which softmax ignores. On the values it stays.
        values["bias"] = from_array(both.tensors["bias"].floats().reshape(heads, -1)[:, key_dim:], tensor.origin)
    return Weight(for_keys, {"weight": stacked([transposed(i) for i in range(heads)])}), Weight(for_values, values)
