"""Adding the multi-token prediction (MTP) layer to the weights that will be loaded."""

import logging
from dataclasses import replace

from hetero_moe.checkpoints.checkpoint import Checkpoint
from hetero_moe.checkpoints.gguf import find_gguf
from hetero_moe.checkpoints.huggingface import find_hf
from hetero_moe.checkpoints.inventory import Inventory
from hetero_moe.errors import InputError
from hetero_moe.options import Speculation
from hetero_moe.weights.params import Param
from hetero_moe.weights.weight import Weight

log = logging.getLogger(__name__)


def mtp_weights(checkpoint: Checkpoint) -> list[Weight]:
    """Raises if there is no layer that could run."""
    if not checkpoint.mtp:
        raise InputError(f"{checkpoint.path} has no multi-token prediction layer")
    inventory = Inventory(checkpoint.path, checkpoint.mtp)
    has_our_names = next(iter(checkpoint.mtp)).startswith("blk.")
    head, gains = checkpoint.spec.rotated_mtp_params()

    def has(param: Param) -> bool:
        return (param.name if has_our_names else param.hf_name) in inventory

    params = list(checkpoint.spec.mtp_params())
    # Under Hugging Face's names, an unrotated release has that head too, but only as a copy of the model's.
    if has(head) and (has_our_names or checkpoint.is_rotated or has(gains)):
        params += filter(has, (head, gains))
    elif checkpoint.is_rotated or has(gains):
        raise InputError(
            f"{checkpoint.path} is rotated (QuaRot), and its MTP layer has no head that was rotated with it"
        )
    find = find_gguf if has_our_names else find_hf
    return [weight for param in params for weight in find(inventory, param)]


def has_usable_mtp(checkpoint: Checkpoint) -> bool:
    try:
        return bool(mtp_weights(checkpoint))
    except InputError:
        return False


def _with_mtp(checkpoint: Checkpoint) -> Checkpoint:
    added = {weight.param.name: weight for weight in mtp_weights(checkpoint)}
    return replace(checkpoint, spec=checkpoint.spec.with_mtp(), weights={**checkpoint.weights, **added})


def for_speculation(checkpoint: Checkpoint, speculation: Speculation) -> Checkpoint:
    is_wanted = speculation == "mtp" or (speculation == "auto" and checkpoint.mtp)
    if checkpoint.spec.runs_mtp or not is_wanted:
        return checkpoint
    try:
        return _with_mtp(checkpoint)
    except InputError as error:
        if speculation == "mtp":
            raise InputError(f"--speculation mtp: {error}") from None
        log.warning("the MTP layer cannot be used, so drafts come from n-grams alone: %s", error)
        return checkpoint
