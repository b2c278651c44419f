"""The vision encoder's attention kernel, against float64."""

import numpy as np
import pytest
import torch

from hetero_moe import _kernels
from tests.reference import row_errors

each_isa = pytest.mark.parametrize("isa", _kernels.supported_isas())


def attend(isa, queries, keys, values, heads):
    context, out = _kernels.Context([(-1, [0])], isa), np.empty_like(queries)
    attention = _kernels.ImageAttention(context, keys, values, heads)
    attention.attend(context, queries, (queries.shape[1] / heads) ** -0.5, out)
    return out


@each_isa
@pytest.mark.parametrize(("patches", "heads", "dim"), [(1, 1, 8), (300, 2, 72), (129, 3, 35), (256, 1, 128)])
@pytest.mark.parametrize("sharpness", [0, 1, 4])
def test_it_is_finer_than_bfloat16(isa, patches, heads, dim, sharpness):
    queries, keys, values = np.random.default_rng(0).standard_normal((3, patches, heads * dim), np.float32)
    queries *= sharpness
    by_head = (
        torch.from_numpy(each).double().view(patches, heads, dim).transpose(0, 1) for each in (queries, keys, values)
    )
    right = torch.nn.functional.scaled_dot_product_attention(*by_head).transpose(0, 1).flatten(1).numpy()
    assert row_errors(attend(isa, queries, keys, values, heads), right).max() < 2**-8


@each_isa
def test_the_largest_sums_do_not_overflow_and_a_nan_shows(isa):
    ones = np.full((256, 128), 1000, np.float32)
    np.testing.assert_allclose(attend(isa, ones, ones, -ones, 1), -ones, rtol=1e-6)
    values = ones.copy()
    values[3, 5] = np.nan
    assert np.isnan(attend(isa, ones, ones, values, 1)[:, 5]).all()
