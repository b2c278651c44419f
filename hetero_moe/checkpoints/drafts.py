"""Adding the model's drafter, an MTP layer or DSpark, to the weights that will be loaded."""

import logging
from dataclasses import replace

from hetero_moe.checkpoints.checkpoint import Checkpoint
from hetero_moe.checkpoints.draft_file import draft_file_beside, with_draft_file
from hetero_moe.checkpoints.gguf import find_gguf
from hetero_moe.checkpoints.huggingface import find_hf
from hetero_moe.checkpoints.inventory import Inventory
from hetero_moe.errors import InputError
from hetero_moe.models.drafters.mtp import Mtp
from hetero_moe.options import EngineOptions, Speculation
from hetero_moe.weights.params import Param
from hetero_moe.weights.weight import Weight

log = logging.getLogger(__name__)


def draft_weights(checkpoint: Checkpoint) -> list[Weight]:
    """Raises if there is no drafter that could run."""
    draft_model = checkpoint.spec.draft_model
    if not (checkpoint.mtp and draft_model):
        raise InputError(f"{checkpoint.path} has no multi-token prediction layer or DSpark drafter")
    inventory = Inventory(checkpoint.path, checkpoint.mtp)
    has_our_names = next(iter(checkpoint.mtp)).startswith("blk.")
    params = list(draft_model.params())
    if isinstance(draft_model, Mtp):
        params += _rotated_params(checkpoint, draft_model, inventory, has_our_names)
    elif checkpoint.is_rotated:
        raise InputError(f"{checkpoint.path} is rotated (QuaRot), which its {draft_model.title} does not allow for")
    find = find_gguf if has_our_names else find_hf
    return [weight for param in params for weight in find(inventory, param)]


def _rotated_params(checkpoint: Checkpoint, mtp: Mtp, inventory: Inventory, has_our_names: bool) -> list[Param]:
    head, gains = mtp.rotated_params()

    def has(param: Param) -> bool:
        return (param.name if has_our_names else param.hf_name) in inventory

    if mtp.keys.mtp_has_own_head:
        return [gains] if has(gains) else []
    # Under Hugging Face's names, an unrotated release has that head too, but only as a copy of the model's.
    if has(head) and (has_our_names or checkpoint.is_rotated or has(gains)):
        return list(filter(has, (head, gains)))
    if checkpoint.is_rotated or has(gains):
        raise InputError(
            f"{checkpoint.path} is rotated (QuaRot), and its MTP layer has no head that was rotated with it"
        )
    return []


def has_usable_drafter(checkpoint: Checkpoint) -> bool:
    try:
        return bool(draft_weights(checkpoint))
    except InputError:
        return False


def _with_drafter(checkpoint: Checkpoint, speculation: Speculation) -> Checkpoint:
    added = {weight.param.name: weight for weight in draft_weights(checkpoint)}
    draft_model = checkpoint.spec.draft_model
    if draft_model and speculation not in ("auto", draft_model.name):
        raise InputError(f"{checkpoint.path} has another drafter; pass --speculation {draft_model.name}")
    return replace(checkpoint, spec=checkpoint.spec.with_draft_model(), weights={**checkpoint.weights, **added})


def without_drafter(checkpoint: Checkpoint) -> Checkpoint:
    """Undoes `for_speculation`."""
    if not checkpoint.spec.runs_draft_model:
        return checkpoint
    added = {weight.param.name for weight in draft_weights(checkpoint)}
    weights = {name: weight for name, weight in checkpoint.weights.items() if name not in added}
    return replace(checkpoint, spec=checkpoint.spec.model_copy(update={"runs_draft_model": False}), weights=weights)


def for_speculation(checkpoint: Checkpoint, options: EngineOptions) -> Checkpoint:
    speculation = options.speculation
    if checkpoint.spec.runs_draft_model or not options.wants_drafter:
        return checkpoint
    if options.draft_model:
        return _with_drafter(with_draft_file(checkpoint, options.draft_model), speculation)
    try:
        if not checkpoint.mtp and (path := draft_file_beside(checkpoint)):
            return _with_drafter(with_draft_file(checkpoint, path), speculation)
        return _with_drafter(checkpoint, speculation) if checkpoint.mtp or speculation != "auto" else checkpoint
    except InputError as error:
        if speculation != "auto":
            raise InputError(f"--speculation {speculation}: {error}") from None
        log.warning("the model's drafter cannot be used, so drafts come from n-grams alone: %s", error)
        return checkpoint
