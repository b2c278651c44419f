"""Our quantizers, as `gguf` reads their blocks."""

import gguf
import numpy as np
import pytest
from ml_dtypes import bfloat16

from hetero_moe.checkpoints.sources import open_checkpoint
from hetero_moe.cli.quantize import quantize
from hetero_moe.errors import InputError
from hetero_moe.host.threads import start_kernels
from tests import builders
from tests.reference import typical_error

# llama.cpp's own errors on normal weights, from `ggml_quantize_chunk`.
BOUNDS = {
    "Q2_K": 0.2964, "Q3_K": 0.1507, "Q4_K": 0.0714, "Q5_K": 0.0362, "Q6_K": 0.0178,
    "IQ4_NL": 0.0761, "Q5_0": 0.0427, "Q8_0": 0.0054,
}  # fmt: skip
NORMAL = np.random.default_rng(7).normal(0, 0.02, (256, 1024)).astype(np.float32)


def round_trip(type, values, source_type="F32"):
    kind = gguf.GGMLQuantizationType[type]
    blocks = np.empty(gguf.quant_shape_to_byte_shape(values.shape, kind), np.uint8)
    start_kernels().quantize(type, source_type, values.view(np.uint8), blocks)
    return gguf.dequantize(blocks, kind)


@pytest.mark.parametrize("type", BOUNDS)
def test_they_lose_no_more_than_llama_cpp(type):
    assert np.linalg.norm(round_trip(type, NORMAL) - NORMAL) <= BOUNDS[type] * np.linalg.norm(NORMAL)


@pytest.mark.parametrize(("source_type", "dtype"), [("F16", np.float16), ("BF16", bfloat16)])
def test_sixteen_bit_floats_are_read_as_they_are(source_type, dtype):
    narrow = NORMAL.astype(dtype)
    np.testing.assert_array_equal(round_trip("Q4_K", narrow, source_type), round_trip("Q4_K", np.float32(narrow)))


@pytest.mark.parametrize("type", BOUNDS)
def test_awkward_rows(type):
    normal = np.random.default_rng(8).normal(0, 1, 256)
    constants = [np.full(256, value) for value in (0, 3, -3)]
    spike = np.where(np.arange(256) == 9, 50, 0)
    values = np.float32([*constants, np.abs(normal) + 1, -np.abs(normal), 1e-5 * normal, 1e4 * normal, spike])
    errors = np.linalg.norm(round_trip(type, values) - values, axis=1)
    assert np.all(errors <= max(0.1, 1.25 * BOUNDS[type]) * np.linalg.norm(values, axis=1))
    for bad in (np.nan, np.inf):
        values[3, 100] = bad
        with pytest.raises(ValueError, match="NaN, infinite"):
            round_trip(type, values)


@pytest.fixture(scope="module")
def odd_width(tmp_path_factory):
    return builders.save_model(tmp_path_factory.mktemp("odd"), "qwen3_moe", calm=True, moe_intermediate_size=640)


@pytest.mark.parametrize(
    ("wanted", "up", "down"),
    [(None, "Q4_K", "IQ4_NL"), ("Q2_K", "Q2_K", "IQ4_NL"), ("q5_k", "Q5_K", "Q5_0"), ("Q8_0", "Q8_0", "Q8_0")],
)
def test_the_experts_get_the_type_asked_for_or_its_like(tmp_path, odd_width, wanted, up, down):
    quantize(str(odd_width), tmp_path, expert_type=wanted)
    weights = open_checkpoint(tmp_path).weights
    assert [weights[f"blk.2.ffn_{name}_exps"].main.type for name in ("up", "down")] == [up, down]
    assert typical_error(tmp_path, odd_width) < 0.03 + BOUNDS[up] / 2


def test_an_expert_type_that_could_not_apply_is_refused(tmp_path, odd_width, like_kimi):
    with pytest.raises(InputError, match="--expert-type is for --format merged"):
        quantize(str(odd_width), tmp_path, format="w8a8", expert_type="Q2_K")
    with pytest.raises(InputError, match="IQ2_S: we quantize only to Q4_K_M, Q2_K"):
        quantize(str(odd_width), tmp_path, expert_type="IQ2_S")
    with pytest.raises(InputError, match="--expert-type needs float or FP8 experts"):
        quantize(str(like_kimi), tmp_path, expert_type="Q2_K")
