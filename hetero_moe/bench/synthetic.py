"""Models with random weights, made in memory, for checks that have nothing to download."""

import functools
from pathlib import Path
from typing import Any

import numpy as np

from hetero_moe import _kernels
from hetero_moe.checkpoints.checkpoint import Checkpoint, Kind
from hetero_moe.weights.hf_config import parse_config
from hetero_moe.weights.layout import Module, Role, modules
from hetero_moe.weights.quantizers import to_blocks, to_w8a8
from hetero_moe.weights.tensor import Bytes, Parts, Tensor, decode, from_array, mapped, to_bfloat16
from hetero_moe.weights.weight import Weight

_ROWS = 4096
_COMMON = {
    "vocab_size": 512, "hidden_size": 256, "num_hidden_layers": 2, "max_position_embeddings": 512,
    "num_attention_heads": 8, "moe_intermediate_size": 256, "num_experts_per_tok": 8, "norm_topk_prob": True,
    "intermediate_size": 256, "rms_norm_eps": 1e-6,
}  # fmt: skip
# Heads and routers have the released models' sizes, since vendor kernels are specialised for them.
_MODELS = {
    "DeepSeek": {
        "model_type": "deepseek_v3", "q_lora_rank": 256, "kv_lora_rank": 512, "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64, "v_head_dim": 128, "num_experts": 256, "n_group": 8, "topk_group": 4,
        "n_shared_experts": 1, "first_k_dense_replace": 1, "routed_scaling_factor": 1,
    },
    "Qwen": {"model_type": "qwen3_moe", "head_dim": 128, "num_key_value_heads": 2, "num_experts": 16},
}  # fmt: skip


def _static(tensor: Tensor) -> Parts:
    parts, scale, offset = to_w8a8(tensor), np.array([1 / 24], np.float32), np.array([-5], np.float32)
    sums = mapped(parts["weight"], "I32", 1, lambda rows: -5 * -rows.view(np.int8).sum(1, np.int32, keepdims=True))
    extras = {"input_scale": scale, "input_offset": offset, "deq_scale": parts["weight_scale"].floats() * scale}
    return {
        "weight": parts["weight"],
        "quant_bias": sums,
        **{k: from_array(v, tensor.origin) for k, v in extras.items()},
    }


def small_config(name: str, **changes: Any) -> dict[str, Any]:
    return _COMMON | _MODELS[name] | changes


def small_model(name: str, context: _kernels.Context, **changes: Any) -> Checkpoint:
    config, rng = parse_config(small_config(name, **changes), Path(name)), np.random.default_rng(0)

    @functools.cache
    def rows(cols: int) -> Bytes:
        """Experts are random draws from these: as distinct as their own would be, and far quicker to make."""
        values = rng.standard_normal((_ROWS, cols), np.float32) / cols**0.5
        return to_blocks(context, from_array(values, name), "Q4_K").read(0, _ROWS)

    def weight(module: Module) -> Weight:
        if module.role is Role.EXPERTS:
            pool, drawn = rows(module.shape[2]), rng.integers(_ROWS, size=module.shape[0] * module.shape[1])
            return Weight(module, {"weight": Tensor("Q4_K", module.shape, module.name, lambda a, b: pool[drawn[a:b]])})
        values = rng.standard_normal(module.shape, np.float32)
        if module.role is Role.VECTOR:
            values /= 8
            values += not module.name.endswith("exp_probs_b")
        elif module.role is not Role.EMBEDDING:
            values /= module.shape[-1] ** 0.5
        tensor = from_array(decode("BF16", to_bfloat16(values)), module.name)  # exact in any device's floats
        # Layer 1's attention stays float, so that int8 rounding does not blunt the attention checks.
        if module.role is Role.LINEAR and not module.name.startswith("blk.1.attn"):
            return Weight(module, _static(tensor) if module.name.endswith("attn_v") else to_w8a8(tensor))
        return Weight(module, {"weight": tensor})

    return Checkpoint(Kind.MERGED, Path(name), [], config, {each.name: weight(each) for each in modules(config)}, {})
