"""What the CPU's attention is held to. Its 16-bit integers must be about as good as a float16 cache would be."""

import numpy as np
import torch


def exact_attention(queries, keys, values, is_seen, scale):
    """All are [positions, heads, width], and so is the result."""
    operands = (torch.tensor(each).double().transpose(0, 1) for each in (queries, keys, values))
    mask = torch.tensor(is_seen)
    result = torch.nn.functional.scaled_dot_product_attention(*operands, mask, scale=scale, enable_gqa=True)
    return result.transpose(0, 1).numpy()


def assert_attends(got, queries, keys, values, is_seen, scale, bits=16):
    want = exact_attention(queries, keys, values, is_seen, scale)
    in_float16 = exact_attention(queries, keys.astype("f2"), values.astype("f2"), is_seen, scale)
    errors, usual = (np.linalg.norm(each.reshape(want.shape) - want, axis=2) for each in (got, in_float16))
    allowance = 1 if bits == 16 else 64  # the ratio of the two types' largest levels
    assert errors.mean() < allowance * usual.mean() and errors.max() < 2 * allowance * usual.max()
