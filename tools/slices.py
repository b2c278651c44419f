"""GGUFs for races: a few layers of a large model at its real widths, with random weights.

They are written without ever holding the floats. A quantized matrix draws its rows from a few thousand.
"""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
import transformers
from huggingface_hub import snapshot_download
from numpy.typing import NDArray

from tests import deepseek_v41, deepseek_v41_gguf, gemma, gguf_newer, minimax, step_and_mimo
from tests.builders import adds_one
from tests.gguf_builder import add_config, add_vocabulary, architecture_of, blocks_of, renamed
from tests.released_sizes import SIZES

_VOCABULARY = "ibm-granite/granite-3.1-1b-a400m-instruct"
_DISTINCT_ROWS = 4096
_SMALL = 1 << 21  # values, up to which a tensor is made as floats
_TOKENS = {"vocab_size": 49280, "bos_token_id": 0, "eos_token_id": 0, "tie_word_embeddings": False}

Tensors = dict[str, torch.Tensor]


class Slice(NamedTuple):
    config: Callable[[], Any]
    expert_type: str | None = None  # or else Q4_K_M's mix
    # The converter's own steps for this architecture. The first returns any tensors that it makes from the config,
    # and the second changes the checkpoint's.
    add_metadata: Callable[[gguf.GGUFWriter, Any], Tensors | None] | None = None
    rearrange: Callable[[gguf.GGUFWriter, Tensors, Any], object] | None = None


def _hybrid() -> Any:
    """Eight layers of Qwen3.5-35B, with half of its experts."""
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]}
    return transformers.Qwen3_5MoeTextConfig(
        **_TOKENS, num_hidden_layers=8, num_experts=128, max_position_embeddings=262144, rope_parameters=rope
    )


def _add_hybrid_metadata(writer: gguf.GGUFWriter, config: Any) -> None:
    writer.add_rope_dimension_sections([*config.rope_parameters["mrope_section"], 0])
    _add_value_length(writer, config)


def _add_value_length(writer: gguf.GGUFWriter, config: Any) -> None:
    """llama.cpp needs this key where the heads do not add up to the hidden size."""
    writer.add_value_length(config.head_dim)


def _deep() -> Any:
    """Half of the layers of Qwen3-30B."""
    return transformers.Qwen3MoeConfig(**_TOKENS, num_hidden_layers=24, head_dim=128, norm_topk_prob=True)


def _wide() -> Any:
    """Two layers that are nearly all routed experts, of DeepSeek-V3's size."""
    return transformers.Qwen3MoeConfig(
        **_TOKENS | {"vocab_size": 512}, num_hidden_layers=2, hidden_size=7168, num_attention_heads=56, head_dim=128,
        num_experts=64, moe_intermediate_size=2048, norm_topk_prob=True,
    )  # fmt: skip


def _latent() -> Any:
    """Two layers of DeepSeek-V3's attention, with a few narrow experts."""
    return transformers.DeepseekV3Config(
        **_TOKENS, num_hidden_layers=2, first_k_dense_replace=0, n_routed_experts=8, num_experts_per_tok=2, n_group=1,
        topk_group=1, moe_intermediate_size=256, max_position_embeddings=163840,
    )  # fmt: skip


def _gemma() -> Any:
    """Six layers of Gemma 4 26B-A4B, five of them with a window, and half of its experts."""
    return transformers.Gemma4TextConfig(
        **_TOKENS | {"tie_word_embeddings": True}, num_hidden_layers=6, hidden_size=2816, intermediate_size=2112,
        num_attention_heads=16, num_key_value_heads=8, num_global_key_value_heads=2, attention_k_eq_v=True,
        enable_moe_block=True, num_experts=64, top_k_experts=8, moe_intermediate_size=704, sliding_window=1024,
        hidden_size_per_layer_input=0, final_logit_softcapping=30.0,
    )  # fmt: skip


def _minimax() -> Any:
    """Three layers of MiniMax-M3.1, the first of them dense, and 24 of its 128 experts."""
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.5}
    return transformers.MiniMaxM3VLTextConfig(
        **_TOKENS, num_hidden_layers=3, num_local_experts=24, layer_types=["indexed_attention"] * 3,
        mlp_layer_types=["dense", "sparse", "sparse"], rope_parameters=rope,
    )  # fmt: skip


def _deepseek_v41() -> Any:
    """Four layers of DeepSeek-V4.1-Flash, two of them sources, with 24 of its experts and one small Engram table."""
    sizes = {key: value for key, value in SIZES["V4.1-Flash"].items() if key != "model_type"} | _TOKENS
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, "original_max_position_embeddings": 65536}
    changes = {
        "num_hidden_layers": 4, "n_routed_experts": 24, "compress_ratios": [2, 2, 1, 1], "kv_source_layer_ids": [0, 2],
        "index_source_layer_ids": [0, 2], "candidate_source_layer_id": 2, "engram_layer_ids": [1],
        "engram_vocab_size": 20_000, "qk_rope_head_dim": 64, "rope_parameters": rope,
    }  # fmt: skip
    return deepseek_v41.DeepseekV41TextConfig(**sizes | changes)


def _add_deepseek_v41_metadata(writer: gguf.GGUFWriter, config: Any) -> None:
    deepseek_v41_gguf.add_metadata(writer, config, token_map=list(range(config.vocab_size)))


def _kimi_k3() -> Any:
    """Two layers of Kimi-K3, one of each kind, with 24 of its experts."""
    return transformers.AutoConfig.for_model(
        "kimi_k3", **_TOKENS, pad_token_id=None, num_hidden_layers=2, hidden_size=7168, num_attention_heads=96,
        num_key_value_heads=96, q_lora_rank=1536, linear_num_heads=96, linear_attn_config={"gate_lower_bound": -5.0},
        layer_types=["linear_attention", "full_attention"], mlp_layer_types=["sparse"] * 2, num_experts=24,
        num_experts_per_tok=4, n_shared_experts=2, moe_intermediate_size=3072, routed_expert_hidden_size=3584,
        latent_moe_use_norm=True, attn_res_block_size=1, activation_situ_beta=4.0, activation_situ_linear_beta=25.0,
    )  # fmt: skip


def _hy3() -> Any:
    """Two layers of Hy3, with a third of its experts."""
    return transformers.HYV3Config(**_TOKENS, num_hidden_layers=2, mlp_layer_types=["sparse"] * 2, num_experts=64)


def _rename_hy3_biases(writer: gguf.GGUFWriter, tensors: Tensors, config: Any) -> None:
    """To the checkpoint's name, which llama.cpp keeps without a suffix."""
    for name in list(tensors):
        tensors[name.replace("e_score_correction_bias", "expert_bias")] = tensors.pop(name)


def _mimo() -> Any:
    """Three layers of MiMo-V2-Flash, two of them with a window, and 48 of its experts."""
    return transformers.MiMoV2FlashConfig(
        **_TOKENS, num_hidden_layers=3, mlp_layer_types=["sparse"] * 3, n_routed_experts=48, sliding_window=128
    )


def _step() -> Any:
    """Four layers of Step-3.5-Flash, three of them with a window, and a sixth of its experts."""
    scaling = {"rope_type": "llama3", "factor": 2.0, "low_freq_factor": 1.0, "high_freq_factor": 32.0}
    return transformers.Step3p7TextConfig(
        **_TOKENS, num_hidden_layers=4, layer_types=["full_attention"] + ["sliding_attention"] * 3, sliding_window=512,
        mlp_layer_types=["sparse"] * 4, n_routed_experts=48, num_sliding_attention_heads=96,
        rope_theta=[5e6, 1e4, 1e4, 1e4], partial_rotary_factors=[0.5, 1.0, 1.0, 1.0], swiglu_limits=[0] * 4,
        swiglu_limits_shared=[0] * 4, rope_scaling={**scaling, "original_max_position_embeddings": 65536},
    )  # fmt: skip


def _add_step_metadata(writer: gguf.GGUFWriter, config: Any) -> Tensors:
    _add_value_length(writer, config)
    return dict(step_and_mimo.add_gguf_metadata(writer, config))


SLICES = {
    "deep": Slice(_deep, "Q4_K", _add_value_length),
    "deepseek-v41": Slice(_deepseek_v41, "MXFP4", _add_deepseek_v41_metadata),
    "gemma4": Slice(_gemma, add_metadata=gemma.add_gguf_metadata),
    "hy3": Slice(_hy3, add_metadata=_add_value_length, rearrange=_rename_hy3_biases),
    "hybrid": Slice(_hybrid, add_metadata=_add_hybrid_metadata),
    "kimi-k3": Slice(_kimi_k3, "MXFP4", rearrange=gguf_newer.rearrange),
    "latent": Slice(_latent),
    "mimo": Slice(_mimo, add_metadata=step_and_mimo.add_gguf_metadata),
    "minimax-m3": Slice(_minimax, add_metadata=minimax.add_gguf_metadata),
    "step": Slice(_step, add_metadata=_add_step_metadata),
    "wide": Slice(_wide),
    **{f"wide-{type}": Slice(_wide, type) for type in ("MXFP4", "IQ3_XXS", "IQ2_XS", "IQ1_S")},
}


def _type_of(name: str, cols: int, expert_type: str | None) -> str:
    """About llama.cpp's Q4_K_M."""
    if re.search(r"norm|ffn_gate_inp|conv1d|ssm_a$|sinks|exp_probs_b|\.bias$|scale|rope_freqs|res_score", name):
        return "F32"
    if re.search(r"indexer\.[qk]_proj", name):  # as the converter leaves them
        return "F32"
    if re.search(r"hc_|engram_gate", name):
        return "F32"
    if expert_type and "_exps" in name:
        return expert_type
    if cols % 256:
        return "Q5_0"
    return "Q6_K" if re.search(r"^output|blk\.\d*[02468]\.(attn_v\.|ffn_down)", name) else "Q4_K"


@functools.cache
def _random_rows(type: str, cols: int, spread: float) -> NDArray[np.uint8]:
    rng = np.random.default_rng(cols)
    if not type.startswith("IQ"):
        return np.asarray(blocks_of(rng.normal(0, spread, (_DISTINCT_ROWS, cols)).astype(np.float32), type))
    # No Python package can make codebook types. Any bytes are a block, after its float16 scale.
    _, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type]]
    blocks = rng.integers(256, size=(_DISTINCT_ROWS, cols // 256, block_bytes), dtype=np.uint8)
    blocks[..., :2] = np.array([2**-13], np.float16).view(np.uint8)
    return blocks.reshape(_DISTINCT_ROWS, -1)


def _small_tensor(config: Any, name: str, shape: torch.Size) -> torch.Tensor:
    if config.model_type == "gemma4_text" and name.endswith("k_norm.weight"):  # it scales the scores
        return torch.full(shape, shape[0] ** -0.5)
    if re.search(r"norm|router\.\w*scale|layer_scalar", name):
        return torch.zeros(shape) if adds_one(config, name) else torch.ones(shape)
    return 0.02 * torch.randn(shape)


def write_slice(name: str, path: Path) -> None:
    slice = SLICES[name]
    config = slice.config()
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    with torch.device("meta"):
        shapes = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    if config.tie_word_embeddings:
        del shapes["lm_head.weight"]
    tensors = {
        key: _small_tensor(config, key, each.shape) if each.numel() <= _SMALL else each for key, each in shapes.items()
    }
    writer = gguf.GGUFWriter(partial := path.with_suffix(".partial"), architecture_of(config))
    add_config(writer, config)
    add_vocabulary(writer, Path(snapshot_download(_VOCABULARY, allow_patterns="*.json")), config.vocab_size)
    if slice.rearrange:
        slice.rearrange(writer, tensors, config)
    from_config = slice.add_metadata(writer, config) if slice.add_metadata else None
    for key, tensor in (dict(renamed(tensors, config)) | (from_config or {})).items():
        type = _type_of(key, tensor.shape[-1], slice.expert_type)
        if type == "F32":
            values = _small_tensor(config, key, tensor.shape) if tensor.is_meta else tensor
            writer.add_tensor(key, values.contiguous().numpy())
            continue
        spread = 1 if "token_embd" in key else 0.02  # so that the routing follows the token, as in a trained model
        rows = _random_rows(type, tensor.shape[-1], spread)[rng.integers(_DISTINCT_ROWS, size=tensor.shape[:-1])]
        writer.add_tensor(key, rows, raw_dtype=gguf.GGMLQuantizationType[type])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    partial.rename(path)
