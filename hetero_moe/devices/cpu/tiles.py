"""Loading weights into the native kernels' tiles."""

from hetero_moe import _kernels
from hetero_moe.weights.weight import Weight

_MOST_READERS = 16


def matrix_shape(weight: Weight) -> tuple[str, int, int, int]:
    tensor = weight.main
    return tensor.type, tensor.rows // tensor.shape[-2], tensor.shape[-2], tensor.cols


def load_matrix(context: _kernels.Context, weight: Weight, file: _kernels.SharedFile | None = None) -> _kernels.Matrix:
    """A matrix or a stack of them, re-tiled a chunk at a time by the whole pool."""
    matrix = _kernels.Matrix(context, *matrix_shape(weight), file)
    for first, rows in weight.main.chunks_ahead(min(_MOST_READERS, 2 * context.threads)):
        matrix.load_rows(context, first, rows)
    if weight.main.type == "I8":
        int8 = weight.int8_scales()
        matrix.set_scales(int8.scales, int8.biases, int8.input_scale, int8.input_offset)
    return matrix
