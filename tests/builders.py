"""Small models and their files, made with transformers, `gguf` and `safetensors` rather than with our own writers."""

import json
import re
import shutil

import gguf
import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from hetero_moe.placement.host import start_kernels

CHAT_TEMPLATE = (
    "{% for m in messages %}{% if m.content == 'refuse' %}{{ raise_exception('no thanks') }}{% endif %}"
    "<|role|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|role|>assistant\n{% endif %}"
)
CORPUS = "the quick brown fox jumps over the lazy dog, and then the other foxes jump over those dogs. 你好，世界！"  # noqa: RUF001
GRANITE = {
    "model_type": "granitemoe",
    "vocab_size": 331,  # larger than the tokenizer's, and not a whole number of tiles
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_local_experts": 6,
    "num_experts_per_tok": 3,
    "max_position_embeddings": 4096,
    "attention_multiplier": 0.1,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 0.7,
    "rope_theta": 50000.0,
    "tie_word_embeddings": True,
    "bos_token_id": 0,
    "eos_token_id": 0,
}


def save_tokenizer(folder):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=310, special_tokens=["<|end|>", "<|role|>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([CORPUS], trainer)
    backend = transformers.TokenizersBackend(
        tokenizer_object=tokenizer, eos_token="<|end|>", chat_template=CHAT_TEMPLATE
    )
    backend.save_pretrained(folder)


def save_model(folder, settings=GRANITE, seed=0, dtype=torch.bfloat16, **changes):
    """Every weight, bias and norm is random: transformers starts some at 0 or 1, where mistakes do not show."""
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**{**settings, **changes}))
    for name, tensor in model.state_dict().items():
        if name.endswith("bias"):
            tensor.normal_(0, 0.2)
        elif tensor.ndim == 1:
            tensor.uniform_(0.5, 1.5)
        else:
            tensor.normal_(0, tensor.shape[-1] ** -0.5)
    model.to(dtype).save_pretrained(folder)
    save_tokenizer(folder)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edited_copy(source, folder, edit):
    """A copy of a one-file checkpoint, after edit(its dict of tensors)."""
    shutil.copytree(source, folder)
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


def static_w8a8(weight, bias=None, input_scale=0.04, input_offset=-7, as_int64=False):
    """One layer as msModelSlim stores it."""
    scale = weight.float().abs().amax(1) / 127
    levels = (weight.float() / scale[:, None]).round().to(torch.int8)
    deq_scale = scale * input_scale
    quant_bias = (0 if bias is None else bias.float() / deq_scale) - input_offset * levels.float().sum(1)
    return {
        "weight": levels,
        "input_scale": torch.tensor([input_scale]),
        "input_offset": torch.tensor([float(input_offset)]),
        "deq_scale": deq_scale.view(torch.int32).to(torch.int64) if as_int64 else deq_scale,
        "quant_bias": quant_bias.round().to(torch.int32),
    }


def blocks_of(values, type):
    """`gguf` cannot write K-quants, so those come from our quantizer; its reader is what checks them."""
    kind = gguf.GGMLQuantizationType[type]
    if type not in ("Q4_K", "Q6_K"):
        return gguf.quantize(values, kind)
    out = np.empty(gguf.quant_shape_to_byte_shape(values.shape, kind), np.uint8)
    start_kernels().quantize(
        type, np.ascontiguousarray(values).reshape(-1, values.shape[-1]), out.reshape(-1, out.shape[-1])
    )
    return out


def q4_k_m(name):
    if "norm" in name or "ffn_gate_inp" in name or name.endswith(".bias"):
        return "F32"
    return "Q6_K" if re.search(r"token_embd|^output|blk\.\d*[02468]\.(attn_v|ffn_down)", name) else "Q4_K"


def save_gguf(source, path, type_of=q4_k_m, **writer_options):
    """A GraniteMoe folder as llama.cpp's converter would write it."""
    config = transformers.AutoConfig.from_pretrained(source)
    writer = gguf.GGUFWriter(path, "granitemoe", **writer_options)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_expert_count(config.num_local_experts)
    writer.add_expert_used_count(config.num_experts_per_tok)
    writer.add_attention_scale(config.attention_multiplier)
    writer.add_embedding_scale(config.embedding_multiplier)
    writer.add_residual_scale(config.residual_multiplier)
    writer.add_logit_scale(config.logits_scaling)
    add_vocabulary(writer, source, config.vocab_size)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GRANITE_MOE, config.num_hidden_layers)
    for name, tensor in load_file(source / "model.safetensors").items():
        if "input_linear" in name:
            stem = f"blk.{name.split('.')[2]}.ffn_%s_exps.weight"
            parts = dict(zip((stem % "gate", stem % "up"), tensor.chunk(2, dim=1), strict=True))
        else:
            if "q_proj" in name or "k_proj" in name:
                half = config.hidden_size // config.num_attention_heads // 2
                tensor = tensor.unflatten(0, (-1, 2, half)).transpose(1, 2).flatten(0, 2)
            parts = {names.get_name(name, try_suffixes=(".weight", ".bias")): tensor}
        for key, part in parts.items():
            type = type_of(key)
            writer.add_tensor(key, blocks_of(part.float().numpy(), type), raw_dtype=gguf.GGMLQuantizationType[type])
    return finish_gguf(writer, path)


def add_vocabulary(writer, source, size):
    spec = json.loads((source / "tokenizer.json").read_text())
    tokenizer = transformers.TokenizersBackend.from_pretrained(source)
    texts = {id: text for text, id in tokenizer.get_vocab().items()}
    control = {token["id"] for token in spec["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([texts.get(id, f"[PAD{id}]") for id in range(size)])
    writer.add_token_types([3 if id in control else 1 if id in texts else 5 for id in range(size)])
    writer.add_token_merges([each if isinstance(each, str) else " ".join(each) for each in spec["model"]["merges"]])
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_chat_template(tokenizer.chat_template)


def finish_gguf(writer, path):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
