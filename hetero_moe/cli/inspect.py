"""`hetero-moe inspect`"""

from pathlib import Path
from typing import Annotated

from typer import Argument

from hetero_moe.checkpoints.checkpoint import Kind
from hetero_moe.checkpoints.sources import open_checkpoint
from hetero_moe.devices.footprint import page_bytes
from hetero_moe.devices.interface import PAGE_SIZE
from hetero_moe.weights.layout import Role, modules
from hetero_moe.weights.weight import sizes_by_type


def inspect(path: Annotated[Path, Argument(help="A GGUF, or a folder of any kind that `serve` takes.")]) -> None:
    """Say what a checkpoint is, from its headers."""
    checkpoint = open_checkpoint(path, to_merge=True)
    config, weights = checkpoint.config, checkpoint.weights
    experts = [weight for weight in weights.values() if weight.module.role is Role.EXPERTS]
    parameters = sum(weight.main.rows * weight.main.cols for weight in weights.values())
    attention = (
        f"MLA, latent {config.kv_lora_rank}" if config.kv_lora_rank else f"{config.num_key_value_heads} KV heads"
    )
    routing = (
        f"{config.num_experts_per_tok} of {config.num_experts} in {len(experts) // 3} layers, {config.scoring_func}"
    )
    token_bytes = page_bytes(checkpoint, config.head_dim) // PAGE_SIZE
    notes = {
        "its sizes are those after conversion to BF16": checkpoint.kind is Kind.FP8,
        "it has a multi-token prediction layer": checkpoint.mtp,
        "it is rotated (QuaRot)": checkpoint.is_rotated,
        "its experts have norms of their own, to undo smoothing": any(name.endswith("exps_norm") for name in weights),
        "its norms have biases": any(
            each.module.role is Role.VECTOR and "bias" in each.tensors for each in weights.values()
        ),
        "it lacks the routers' correction biases, so it can be merged but not served": any(
            each.name.endswith("exp_probs_b") and each.name not in weights for each in modules(config)
        ),
    }
    rows = {
        "format": f"{checkpoint.kind}, {len(checkpoint.files)} file(s)",
        "architecture": f"{config.model_type}, {config.num_hidden_layers} layers, {parameters / 1e9:.2f} B parameters",
        "attention": f"{config.num_attention_heads} heads, {attention}, rope {config.rope_parameters.rope_type}",
        "context": f"{config.context_length} tokens, at {token_bytes:,} bytes of cache each",
        "routed experts": f"{routing}: {sizes_by_type(experts)}" if experts else "none",
        "other weights": sizes_by_type(weight for weight in weights.values() if weight.module.role is not Role.EXPERTS),
        "in all": f"{checkpoint.nbytes / 1e9:.2f} GB",
    }
    for label, text in [*rows.items(), *(("note", note) for note, applies in notes.items() if applies)]:
        print(f"{label + ':':16}{text}")
