"""Models whose attention reads only a window or chosen keys: their files, and that the tests would notice a fault."""

import shutil

import pytest
import torch

from hetero_moe.checkpoints.sources import open_checkpoint
from hetero_moe.errors import InputError
from tests import builders
from tests.gguf_builder import all_f32, save_gguf
from tests.reference import assert_agrees, typical_error

WINDOW = {"use_sliding_window": True, "sliding_window": 140}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen2", {**WINDOW, "max_window_layers": 1}),
        ("qwen2_moe", WINDOW),
        ("qwen3_moe", {**WINDOW, "sliding_window": 7}),
        ("mixtral", {"sliding_window": 128}),
        ("gpt_oss", {"swiglu_limit": 1.0, "swiglu_alpha": 1.2, "layer_types": None}),
    ],
)
def test_a_windowed_model_agrees_with_transformers_past_its_window(tmp_path, family, changes):
    """Without the layers' types in the config, it is the family's own rule that is tested."""
    source = builders.save_model(tmp_path / "a", family, **changes)
    builders.edit_json(shutil.copytree(source, tmp_path / "b") / "config.json", layer_types=None)
    assert_agrees(tmp_path / "b", source)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("deepseek_v32", {"index_topk": 2048}),
        ("deepseek_v32", {"index_topk": 9}),
        ("gpt_oss", {"sliding_window": 21}),
        ("gpt_oss", {"layer_types": ["full_attention"] * 3}),
    ],
)
def test_another_budget_or_window_would_be_noticed(small, tmp_path, family, changes):
    builders.edit_json(shutil.copytree(small(family), tmp_path / "a") / "config.json", **changes)
    with pytest.raises(AssertionError):
        assert_agrees(tmp_path / "a", small(family))


def test_a_lost_sink_would_be_noticed(small, tmp_path):
    path = builders.edited_copy(
        small("gpt_oss"), tmp_path / "a", lambda all: all["model.layers.1.self_attn.sinks"].fill_(-99)
    )
    with pytest.raises(AssertionError):
        assert_agrees(path, small("gpt_oss"))


def test_gpt_oss_as_released_in_mxfp4(small, tmp_path):
    """transformers is given the same values as floats."""
    levels, rng = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]), torch.Generator().manual_seed(0)
    packed, floats = {}, {}
    for name, tensor in builders.load_file(small("gpt_oss") / "model.safetensors").items():
        if name.endswith(("gate_up_proj", "down_proj")):
            codes = torch.randint(16, (len(tensor), tensor.shape[2], tensor.shape[1] // 32, 32), generator=rng)
            scales = torch.randint(120, 123, codes.shape[:3], generator=rng)
            packed[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)
            packed[f"{name}_scales"] = scales.to(torch.uint8)
            values = levels[codes % 8] * (1 - 2 * (codes // 8)) * 2.0 ** (scales[..., None] - 127)
            floats[name] = values.flatten(2).transpose(1, 2).bfloat16()

    def pack(tensors):
        for name in floats:
            del tensors[name]
        tensors |= packed

    source = builders.edited_copy(small("gpt_oss"), tmp_path / "floats", lambda all: all.update(floats))
    assert typical_error(builders.edited_copy(source, tmp_path / "packed", pack), source) < 0.02


def test_a_gguf_may_repeat_an_indexer_in_the_layers_that_share_it(small, tmp_path):
    def repeat(_, tensors):
        tensors |= {name.replace("blk.0", "blk.1"): each for name, each in tensors.items() if "0.indexer" in name}

    assert_agrees(save_gguf(small("glm_moe_dsa"), tmp_path / "a.gguf", all_f32, edit=repeat), small("glm_moe_dsa"))


def test_a_stage_never_starts_with_a_layer_that_shares_an_indexer(small):
    spec = open_checkpoint(small("glm_moe_dsa")).spec
    assert spec.stages(2) == [range(2), range(2, 3)]
    with pytest.raises(InputError, match="would part layers"):
        spec.stages(3)
