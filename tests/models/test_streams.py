"""Models with several residual streams, pooled keys or a table on disk: their files, and that a fault would show."""

import json
import os
import re
import shutil

import numpy as np
import pytest
import torch

from hetero_moe.checkpoints.sources import open_checkpoint
from hetero_moe.convert.quantize import quantize_merged
from hetero_moe.convert.writer import Destination
from hetero_moe.engine.scheduler import Chunk
from hetero_moe.errors import InputError
from hetero_moe.host.threads import start_kernels
from hetero_moe.options import EngineOptions
from hetero_moe.planning.footprint import footprint_of
from tests import builders
from tests.gguf_builder import all_f32, save_gguf
from tests.reference import assert_agrees, typical_error
from tests.running import TOKENS, engine_for, logits_of, placed

FAMILIES = ["qwen4_exp", "kimi_linear", "glm5_next", "deepseek_v4"]


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_are_the_same_bits_in_any_chunks(small, family):
    engine = engine_for(small(family, "merged"))
    want = logits_of(engine, TOKENS)
    for chunks in ([1] * 6 + [121, 1, 1, 3, 123, 15], [127, 129, 14]):
        np.testing.assert_array_equal(logits_of(engine, TOKENS, chunks), want)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen4_exp", {"indexer_budget": 20}),
        ("qwen4_exp", {"eos_token_id": 15}),
        ("glm5_next", {"index_topk": 2048}),
        ("glm5_next", {"hc_sinkhorn_iters": 1}),
        ("glm5_next", {"linear_lower_bound": None}),
        ("deepseek_v4", {"index_topk": 5}),
        ("deepseek_v4", {"sliding_window": 19}),
        ("deepseek_v4", {"swiglu_limit": 10}),
    ],
)
def test_another_setting_would_be_noticed(small, tmp_path, family, changes):
    builders.edit_json(shutil.copytree(small(family), tmp_path / "a") / "config.json", **changes)
    with pytest.raises(AssertionError):
        assert_agrees(tmp_path / "a", small(family))


@pytest.mark.parametrize(
    ("family", "pattern"),
    [
        ("qwen4_exp", "1.attn_hyper_connection.block_inject"),
        ("qwen4_exp", "shard_2"),
        ("deepseek_v4", "1.hc_ffn_fn"),
        ("deepseek_v4", "2.attn.attn_sink"),
        ("deepseek_v4", "2.attn.compressor.ape"),
    ],
)
def test_a_lost_tensor_would_be_noticed(small, tmp_path, family, pattern):
    def lose(tensors):
        (lost,) = (each for name, each in tensors.items() if pattern in name)
        lost.zero_()

    path = builders.edited_copy(small(family), tmp_path / "a", lose)
    with pytest.raises(AssertionError):
        assert_agrees(path, small(family))


def test_v4_under_its_makers_names_and_keys(small, tmp_path):
    def rename(tensors):
        for name in list(tensors):
            own = name.removeprefix("model.").replace("embed_tokens", "embed").replace("hc_head.hc", "hc_head")
            tensors[own.replace("attn.norm", "attn.kv_norm")] = tensors.pop(name)
        tensors["layers.0.ffn.gate.bias"] = torch.ones(8)  # which a layer that routes by token has no use for

    path = builders.edited_copy(small("deepseek_v4"), tmp_path / "a", rename) / "config.json"
    config = json.loads(path.read_text())
    config = {key: value for key, value in config.items() if not re.search("layer_types|rope_par|partial|rates", key)}
    yarn = {"type": "yarn", "factor": 32, "original_max_position_embeddings": 128}
    own = {"compress_ratios": [0, 4, 128, 0], "num_hash_layers": 1, "rope_scaling": yarn, "topk_method": "noaux_tc"}
    path.write_text(json.dumps(config | own))
    assert_agrees(path.parent, small("deepseek_v4"))


def test_a_last_layer_may_route_by_token(tmp_path):
    engine = engine_for(builders.save_model(tmp_path, "deepseek_v4", num_hash_layers=3))
    last = engine.runner.run([Chunk(placed(0, TOKENS[:9], [0], wants_all_logits=False), 0, 9)]).logits.copy()
    np.testing.assert_array_equal(last, logits_of(engine, TOKENS[:9])[-1:])


@pytest.mark.parametrize("family", ["kimi_linear", "glm5_next"])
def test_kda_under_its_makers_keys(small, tmp_path, family):
    path = shutil.copytree(small(family), tmp_path / "a") / "config.json"
    config = {key: value for key, value in json.loads(path.read_text()).items() if not key.startswith("linear_")}
    nested = {
        "head_dim": 128,
        "num_heads": 2,
        "short_conv_kernel_size": 4,
        "full_attn_layers": [2],
        "kda_layers": [1, 3],
    }
    if family == "kimi_linear":
        config = {**config, "layer_types": None, "linear_attn_config": nested}
    else:
        config = {"model_type": family, "text_config": {**config, "linear_attn_config": nested}}
    path.write_text(json.dumps(config))
    assert_agrees(path.parent, small(family))


def test_a_gguf_may_join_the_gates_with_the_injection(small, tmp_path):
    def join(_, tensors):
        for name in [name for name in tensors if "_inject" in name]:
            halves = [tensors.pop(each) for each in (name.replace("inject", "down"), name)]
            tensors[name.replace("inject", "down_inject")] = torch.cat(halves)

    assert_agrees(save_gguf(small("qwen4_exp"), tmp_path / "a.gguf", all_f32, edit=join), small("qwen4_exp"))


def test_a_table_in_fp8_is_read_as_it_is_and_survives_quantize(small, tmp_path):
    def with_table(folder, convert):
        def edit(tensors):
            for name in [name for name in tensors if "shard_" in name]:
                levels = (tensors[name].float() * 64).to(torch.float8_e4m3fn)
                tensors |= convert(name, levels)

        return builders.edited_copy(small("qwen4_exp", calm=True), tmp_path / folder, edit)

    floats = with_table("floats", lambda name, levels: {name: levels.float() / 64})
    scale = torch.tensor(1 / 64)
    fp8 = with_table("fp8", lambda name, levels: {name: levels, re.sub("shard_.*", "weight_scale", name): scale})
    assert_agrees(fp8, floats)
    quantize_merged(open_checkpoint(fp8), start_kernels(), Destination(tmp_path / "merged"))
    assert open_checkpoint(tmp_path / "merged").weights["blk.2.ple_table"].main.type == "F8_E4M3"
    assert typical_error(tmp_path / "merged", floats) < 0.1


def test_the_table_is_not_resident_and_outlives_its_name_but_not_its_bytes(small, tmp_path):
    checkpoint = open_checkpoint(small("qwen4_exp"))
    table_bytes = checkpoint.weights["blk.2.ple_table"].nbytes
    assert footprint_of(checkpoint, None, EngineOptions()).host_weights == checkpoint.nbytes - table_bytes
    path = shutil.copytree(small("qwen4_exp"), tmp_path / "a") / "model.safetensors"
    engine = engine_for(path.parent)
    want = logits_of(engine, TOKENS[:9])
    with path.open("r+b") as file:
        path.touch()
        path.unlink()
        np.testing.assert_array_equal(logits_of(engine, TOKENS[:9]), want)
        file.write(b"x")
        file.flush()
        os.utime(file.fileno())  # which must not hide the write
    with pytest.raises(InputError, match="has been overwritten"):
        logits_of(engine, TOKENS[:9])


@pytest.mark.parametrize(
    ("family", "tensor", "complaint"),
    [("qwen4_exp", "heads_offsets", "outside the n-gram table"), ("deepseek_v4", "tid2eid", "names an expert")],
)
def test_constants_that_point_nowhere_are_refused(small, tmp_path, family, tensor, complaint):
    path = builders.edited_copy(
        small(family), tmp_path / "a", lambda all: [all[n].add_(500) for n in all if tensor in n]
    )
    with pytest.raises(InputError, match=complaint):
        engine_for(path)
