"""Other tools' quantized layers, packed here in torch from their published layouts."""

import json
import re
import shutil

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from hetero_moe.checkpoints.checkpoint import Kind
from hetero_moe.checkpoints.sources import open_checkpoint
from hetero_moe.convert.quantize import quantize_merged
from hetero_moe.convert.writer import Destination
from hetero_moe.errors import InputError
from hetero_moe.host.threads import start_kernels
from tests import builders
from tests.reference import assert_agrees, typical_error
from tests.running import TOKENS, engine_for, logits_of

# Each of these returns the tensors to store, and the floats that they stand for.


def fp8(weight):
    rows = len(weight)  # the last block may be short
    blocks = torch.nn.functional.pad(weight.float(), (0, 0, 0, -rows % 128)).unflatten(0, (-1, 128))
    blocks = blocks.unflatten(2, (-1, 128))
    scale = blocks.abs().amax((1, 3), keepdim=True) / 448
    stored = (blocks / scale).to(torch.float8_e4m3fn)
    parts = {"weight": stored.flatten(2).flatten(0, 1)[:rows], "weight_scale_inv": scale[:, 0, :, 0]}
    return parts, (stored.float() * scale).flatten(2).flatten(0, 1)[:rows].bfloat16().float()


def fp8_with_weight_scale(axis):
    """As compressed-tensors stores it: a scale for each row (axis 1), for the tensor (None), or for each block."""

    def convert(weight):
        if axis == "blocks":
            parts, floats = fp8(weight)
            return {"weight": parts["weight"], "weight_scale": parts["weight_scale_inv"]}, floats
        scale = (weight.float().abs().amax(axis, keepdim=True) if axis else weight.float().abs().max()) / 448
        stored = (weight.float() / scale).to(torch.float8_e4m3fn)
        parts = {"weight": stored, "weight_scale": scale, "input_scale": torch.ones(1)}
        return parts, (stored.float() * scale).bfloat16().float()

    return convert


def four_bits(weight, group, dtype=torch.float32):
    groups = weight.float().unflatten(1, (-1, group))
    scale = (groups.abs().amax(2, keepdim=True) / 7.9).to(dtype)
    levels = (groups / scale).round().clamp(-8, 7)
    return levels.flatten(1).to(torch.int8), scale[..., 0], (levels * scale).flatten(1)


def packed_int4(weight):
    levels, scale, floats = four_bits(weight, 32, torch.bfloat16)
    words = ((levels.long() + 8).unflatten(1, (-1, 8)) << torch.arange(0, 32, 4)).sum(2).to(torch.int32)
    return {"weight_packed": words, "weight_scale": scale, "weight_shape": torch.tensor(weight.shape).int()}, floats


def w4a8(packed, group=256):
    def convert(weight):
        levels, scale, floats = four_bits(weight, group)
        parts = {"weight": levels, "weight_scale": scale, "weight_offset": torch.zeros(len(weight), 1)}
        if group < weight.shape[1]:
            parts["weight_scale"] = first = 2.0 ** -torch.randint(3, 9, (len(weight), 1))
            parts |= {"weight_scale_second": scale / first, "weight_offset_second": torch.zeros_like(scale)}
        if packed:
            parts |= {"weight": levels[0::2] & 15 | levels[1::2] << 4, "scale_bias": 8 * floats.sum(1, keepdim=True)}
        return parts, floats

    return convert


def static_w8a8(weight):
    parts = builders.static_w8a8(weight, input_scale=2**-5)
    return parts, parts["weight"] * parts["deq_scale"][:, None] * 2**5


def convert(source, folder, dialect, declared=None, layers=r"\.experts\."):
    """Returns the checkpoint with its experts in this dialect, and a float one with the values that they stand for."""
    floats = {}

    def edit(tensors):
        for name in [name for name in tensors if re.search(layers, name)]:
            parts, floats[name] = dialect(tensors.pop(name))
            tensors |= {name.removesuffix("weight") + suffix: tensor for suffix, tensor in parts.items()}

    stored = builders.edited_copy(source, folder / "stored", edit)
    if declared:
        (stored / "quant_model_description.json").write_text(json.dumps(dict.fromkeys(floats, declared)))
    return stored, builders.edited_copy(source, folder / "meant", lambda tensors: tensors.update(floats))


def expert_values(path):
    weights = [weight for name, weight in open_checkpoint(path).weights.items() if name.endswith("_exps")]
    return np.stack([weight.dequantized(1, weight.main.rows) for weight in weights])  # from the middle of a byte


@pytest.mark.parametrize(
    ("dialect", "kind"),
    [
        (fp8, Kind.FP8),
        (fp8_with_weight_scale(1), Kind.FP8),
        (fp8_with_weight_scale(None), Kind.FP8),
        (fp8_with_weight_scale("blocks"), Kind.FP8),
        (packed_int4, Kind.INT4),
        (w4a8(packed=True), Kind.W4A8),
        (w4a8(packed=False), Kind.W4A8),
        (w4a8(packed=True, group=64), Kind.W4A8),
        (w4a8(packed=False, group=128), Kind.W4A8),
        (static_w8a8, Kind.W8A8),
    ],
    ids=[
        "fp8", "fp8 rows", "fp8 tensor", "fp8 blocks", "int4", "w4a8", "w4a8 unpacked", "w4a8 groups",
        "w4a8 unpacked groups", "static",
    ],
)  # fmt: skip
def test_experts_are_read_exactly_and_run(tmp_path, small, dialect, kind):
    stored, meant = convert(small("qwen3_moe"), tmp_path, dialect, "W4A8_DYNAMIC" if kind is Kind.W4A8 else None)
    assert open_checkpoint(stored).kind is kind
    np.testing.assert_array_equal(expert_values(stored), expert_values(meant))
    assert typical_error(stored, meant) < 0.03
    if kind in (Kind.INT4, Kind.W4A8):
        quantize_merged(open_checkpoint(stored), start_kernels(), Destination(tmp_path / "merged"))
        np.testing.assert_array_equal(expert_values(tmp_path / "merged"), expert_values(meant))
        weight = open_checkpoint(tmp_path / "merged").weights["blk.0.ffn_up_exps"]
        assert 8 * weight.nbytes / (weight.main.rows * weight.main.cols) <= 5


def test_deepseeks_own_fp8_release_quantizes_and_runs(tmp_path, small):
    stored, meant = convert(small("deepseek_v3"), tmp_path, fp8, layers="_proj")
    assert_agrees(stored, meant)
    quantize_merged(open_checkpoint(stored), start_kernels(), Destination(tmp_path / "merged"))
    assert open_checkpoint(tmp_path / "merged").weights["blk.1.ffn_up_exps"].main.type == "Q4_K"


def test_the_legacy_exporters_habits(tmp_path, small):
    """16-bit scales, both sets of them, biases that the config does not declare, and file names of its own."""

    def export(tensors):
        torch.manual_seed(0)
        for layer in (f"model.layers.{i}." for i in range(3)):
            tensors[layer + "input_layernorm.bias"] = shift = torch.randn(256) / 2
            tensors[layer + "post_attention_layernorm.bias"] = torch.zeros(256)
            for name in (f"{layer}self_attn.{x}_proj." for x in "qkv"):
                bias = -tensors[name + "weight"].float() @ shift
                parts = builders.static_w8a8(tensors[name + "weight"], bias, input_scale=3 / 64)
                scales = (parts["deq_scale"] / parts["input_scale"])[:, None].bfloat16()
                parts |= {key: parts[key].bfloat16() for key in ("input_scale", "input_offset")}
                parts |= {"bias": bias, "weight_scale": scales, "weight_offset": torch.zeros_like(scales)}
                tensors |= {name + suffix: tensor for suffix, tensor in parts.items()}

    folder = builders.edited_copy(small("qwen3_moe"), tmp_path / "legacy", export)
    (folder / "model.safetensors").rename(folder / "quant_model_weight_w8a8-00001-of-00001.safetensors")
    assert typical_error(folder, small("qwen3_moe")) < 0.1  # with the shift ignored it is near 1


def test_scales_for_an_8_bit_kv_cache_are_skipped(tmp_path, small):
    names = ("k_scale", "v_scale", "attn.q_scale", "k_proj.k_scale", "kv_scale", "v_zero_point")
    scales = {f"model.layers.0.self_attn.{name}": torch.ones(1) for name in names}
    assert_agrees(builders.edited_copy(small("qwen3"), tmp_path / "a", lambda t: t.update(scales)), small("qwen3"))


def changed(dialect, **changes):
    def convert(weight):
        parts, floats = dialect(weight)
        return {suffix: each.clone() for suffix, each in (parts | changes).items() if each is not None}, floats

    return convert


@pytest.mark.parametrize(
    ("dialect", "declared", "message"),
    [
        (changed(fp8, weight_scale_inv=None), None, "without its weight_scale_inv"),
        (changed(fp8, weight_scale_inv=torch.ones(4, 4)), None, "does not fit"),
        (changed(packed_int4, weight_zero_point=torch.ones(32, 8)), None, "weight_zero_point has no meaning"),
        (changed(w4a8(True), weight_offset=torch.ones(256, 1)), "W4A8_DYNAMIC", "must be symmetric"),
        (changed(w4a8(False), weight=torch.full((256, 256), 9).char()), "W4A8_DYNAMIC", "beyond four bits"),
        (w4a8(True), None, "has the shape"),  # the description was left behind
        (w4a8(True), "W4A16", "is W4A16, which is not supported"),
    ],
)
def test_what_would_be_misread_is_refused(tmp_path, small, dialect, declared, message):
    with pytest.raises(InputError, match=message):
        engine_for(convert(small("qwen3_moe"), tmp_path, dialect, declared)[0])


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_moe"])
def test_a_folder_merged_by_ktransformers_loads_as_it_is(tmp_path, small, family):
    ours = small(family, "merged")
    shutil.copy(ours / "config.json", tmp_path)
    shutil.copy(next(small(family, "w8a8").glob("*.index.json")), tmp_path)  # people copy every .json across
    experts = {each.name: each for each in gguf.GGUFReader(small(family, "gguf")).tensors if "_exps" in each.name}
    for number, shard in enumerate(sorted(ours.glob("*.safetensors"))):
        tensors = {name.replace("probs_b.weight", "probs_b.bias"): each for name, each in load_file(shard).items()}
        for name in tensors.keys() & experts.keys():
            tensors[name] = torch.tensor(experts[name].data).flatten()
            tensors[name.replace(".weight", ".ggml_type")] = torch.tensor(int(experts[name].tensor_type))
        tensors[f"blk.{number}.5.ffn_up_exps"] = torch.ones(256, 1)  # a scale that its Qwen3 script lets through
        save_file(tensors, tmp_path / f"model-{number:05}-of-00003.safetensors")
    assert open_checkpoint(tmp_path).kind is Kind.KTRANSFORMERS
    np.testing.assert_array_equal(*(logits_of(engine_for(each), TOKENS) for each in (tmp_path, ours)))
    save_file({"blk.0.attn_sinks.weight": torch.ones(4)}, tmp_path / "model-00009-of-00003.safetensors")
    with pytest.raises(InputError, match=r"attn_sinks\.weight is not part"):
        open_checkpoint(tmp_path)
