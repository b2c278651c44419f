"""From the names under which makers and transformers store tensors, to the ones that the blocks declare."""

import re

from hetero_moe.models.spec import ModelSpec

Renamings = list[tuple[re.Pattern[str], str]]


def _renamings(pairs: dict[str, str]) -> Renamings:
    return [(re.compile(pattern), replacement) for pattern, replacement in pairs.items()]


# They apply in order, and leave a usual name as it is.
_OF_ANY_FAMILY = _renamings({
    # A checkpoint with a vision tower nests its language model. Kimi's has this first, and Qwen's after "model.".
    r"^language_model\.|(?<=^model\.)(language|text)_model\.": "",
    # gpt-oss has the tensors of a stack of experts side by side, and not inside a module.
    r"_proj_blocks$": "_proj.weight_packed", r"_proj_scales$": "_proj.weight_scale", r"_proj_bias$": "_proj.bias",
})  # fmt: skip
_OF_A_FAMILY = {
    "kimi_k2": _renamings({r"^model\.blocks\.": "model.layers."}),
    "kimi_linear": _renamings({r"block_sparse_moe(?=\.\w+_proj)": "mlp"}),
    "deepseek_v4": _renamings({
        r"^(model\.)?embed\.": "model.embed_tokens.", r"^head\.": "lm_head.",
        r"^(layers\.|norm\.|hc_head)": r"model.\1", r"hc_head\.hc_": "hc_head_",
        r"^mtp\.(\d+)\.norm\.": r"mtp.\1.shared_head.norm.",
        r"^mtp\.(\d+)\.": r"mtp.layers.\1.", r"\.attn\.norm\.": ".attn.kv_norm.", r"\.attn\.": ".self_attn.",
        r"\.ffn\.": ".mlp.", r"\.attn_norm\.": ".input_layernorm.", r"\.ffn_norm\.": ".post_attention_layernorm.",
        r"\.gate\.bias$": ".gate.e_score_correction_bias", r"(?<=shared_experts\.)w1": "gate_proj",
        r"(?<=shared_experts\.)w3": "up_proj", r"(?<=shared_experts\.)w2": "down_proj",
    }),
}  # fmt: skip

# Qwen and V4 keep their MTP layer apart, where others number it after the last layer and use these names.
_MTP = re.compile(r"(?:model\.)?mtp\.(?:layers\.([0-9]{1,3})\.|(\w+)\.)")
_MTP_NAMES = {
    "fc": "eh_proj",
    "fc_embedding": "e_proj",
    "fc_hidden": "h_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head.norm",
}


def usual_name(name: str, spec: ModelSpec) -> str:
    for pattern, replacement in _OF_ANY_FAMILY + _OF_A_FAMILY.get(spec.model_type, []):
        name = pattern.sub(replacement, name)
    if not (match := _MTP.match(name)):
        return name
    module = f"{_MTP_NAMES.get(match[2], match[2])}." if match[2] else ""
    return f"model.layers.{spec.num_hidden_layers + int(match[1] or 0)}.{module}{name[match.end() :]}"
