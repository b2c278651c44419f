"""Rotary frequencies, with the scalings that stretch a model's context: linear, YaRN and Llama 3's."""

import math

import numpy as np

from hetero_moe.weights.config import ModelConfig, Rope
from hetero_moe.weights.tensor import Floats


def _yarn_gain(rope: Rope, strength: float) -> float:
    return 1 + 0.1 * strength * math.log(max(rope.factor, 1)) if rope.rope_type != "default" else 1


def frequencies(config: ModelConfig) -> Floats:
    """Each scaling slows a frequency by `factor` to some degree: fully if it turns slowly, not at all if fast."""
    rope, pairs = config.rope_parameters, config.rotary_dim // 2
    index = np.arange(pairs)
    plain = rope.rope_theta ** -(index / pairs)
    turns = rope.original_max_position_embeddings * plain / (2 * math.pi)  # over the original context
    slowed = np.full(pairs, float(rope.rope_type == "linear"))
    if rope.rope_type == "llama3":
        slowed = np.interp(turns, [rope.low_freq_factor, rope.high_freq_factor], [1, 0])
    if rope.rope_type == "yarn":
        first, last = (pairs * math.log(turns[0] / beta, rope.rope_theta) for beta in (rope.beta_fast, rope.beta_slow))
        if rope.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        slowed = np.clip((index - first) / (last - first or 1e-3), 0, 1)
    return np.asarray(plain * (1 - slowed + slowed / rope.factor) / (rope.divisors or 1), np.float32)


def rotary_gain(config: ModelConfig) -> float:
    """What the cosines and sines are multiplied by."""
    rope = config.rope_parameters
    if rope.rope_type != "yarn":
        return rope.attn_factor
    if rope.attention_factor:
        return rope.attention_factor
    if rope.mscale and rope.mscale_all_dim:
        return rope.attn_factor * _yarn_gain(rope, rope.mscale) / _yarn_gain(rope, rope.mscale_all_dim)
    return rope.attn_factor * _yarn_gain(rope, 1)


def attention_scale(config: ModelConfig) -> float:
    if config.kv_lora_rank:  # DeepSeek applies YaRN's gain to the whole score, not only to the rotary part
        gain = _yarn_gain(config.rope_parameters, config.rope_parameters.mscale_all_dim)
        return gain**2 / math.sqrt(config.qk_nope_head_dim + config.qk_rope_head_dim)
    return config.attention_multiplier or 1 / math.sqrt(config.head_dim)
