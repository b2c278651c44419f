"""From the name of a model to weights that are fit to serve. Whatever can be refused is refused before the hours of
fetching and quantizing."""

import logging
from pathlib import Path

from hetero_moe.checkpoints.checkpoint import Checkpoint
from hetero_moe.checkpoints.sources import open_checkpoint
from hetero_moe.convert.estimate import as_served, bare_config, open_or_estimate
from hetero_moe.convert.quantize import made_type
from hetero_moe.convert.quantize_cache import Origin, last_copy, quantized_copy
from hetero_moe.convert.servable import RANDOM_WEIGHTS, Servable
from hetero_moe.errors import InputError
from hetero_moe.host.folders import cache_home, require_room
from hetero_moe.hubs.model import HubModel, locate_config, named_in_errors
from hetero_moe.hubs.names import hub_name
from hetero_moe.options import EngineOptions, MadeType
from hetero_moe.planning.forecast import refuse_what_cannot_fit
from hetero_moe.progress import Progress

log = logging.getLogger(__name__)


def obtain(model: str, options: EngineOptions, on_quantizing: Progress | None = None) -> Servable:
    if options.load_format == "dummy":
        log.warning("this is a rehearsal, in which %s", RANDOM_WEIGHTS)
        return Servable(locate_config(model, options), rehearsal=options)
    expert_type = _type_to_make(options)
    if not (name := hub_name(model)):
        return _from_path(Path(model).expanduser(), None, options, on_quantizing)
    remote = HubModel(name, options, wants_tower=not options.language_model_only and not options.mmproj)
    origin = Origin(remote.name, remote.version)
    if not remote.has_weights_here:
        if options.quantization != "none" and (copy := last_copy(origin, expert_type)):
            log.info("using the quantized copy in %s, which needs no original", copy)
            return _from_path(copy, None, options.model_copy(update={"expert_type": None}), None)
        if remote.weights:
            _check_before_fetching(model, remote, options)
    with named_in_errors(model, path := remote.fetch()):
        return _from_path(path, origin, options, on_quantizing)


def _check_before_fetching(model: str, remote: HubModel, options: EngineOptions) -> None:
    with named_in_errors(model, described := remote.describe()):
        estimate = open_or_estimate(described, options)
        checkpoint = estimate.checkpoint
        if remote.is_gguf:
            _check_flags_that_need_floats(checkpoint, options)
        # msModelSlim's exports and merged folders do not say in their configs that they are quantized.
        # So the estimate counts only if the files' size bears it out.
        is_float = 0 < 0.9 * estimate.source_bytes < remote.nbytes
        is_size_known = is_float or checkpoint.nbytes <= remote.nbytes
        refuse_what_cannot_fit(checkpoint, options, is_size_known)
    copy_bytes = checkpoint.nbytes if is_float else 0
    require_room([(remote.folder, remote.lacking_bytes), (cache_home(), copy_bytes)], remote.name)


def _from_path(path: Path, origin: Origin | None, options: EngineOptions, on_quantizing: Progress | None) -> Servable:
    if path.is_file() and bare_config(path):
        raise InputError(f"{path} is a config and has no weights; --load-format dummy rehearses it with random ones")
    overrides = options.config_overrides
    checkpoint = open_checkpoint(path, overrides=overrides)
    checkpoint.spec.shard(options.first_rank())  # only to refuse a split that cannot be made
    _check_flags_that_need_floats(checkpoint, options)
    if options.quantization == "none" or not checkpoint.kind.is_float:
        return Servable.of(checkpoint, overrides=overrides)
    origin = origin or Origin(str(checkpoint.path.resolve()))
    expert_type = _type_to_make(options)
    if not last_copy(origin, expert_type):
        refuse_what_cannot_fit(as_served(checkpoint, options).checkpoint, options)
    copy = quantized_copy(checkpoint, origin, options.threads, on_quantizing, expert_type)
    return Servable.of(checkpoint, copy, overrides)


def _check_flags_that_need_floats(checkpoint: Checkpoint, options: EngineOptions) -> None:
    if not checkpoint.kind.is_float and (options.quantization == "none" or options.expert_type):
        flag = "--expert-type" if options.expert_type else "--quantization none"
        raise InputError(f"{flag} needs a float checkpoint, but {checkpoint.path} is {checkpoint.kind}")


def _type_to_make(options: EngineOptions) -> MadeType | None:
    """None for the default, even if it is named, so that one quantized copy serves both spellings."""
    if not options.expert_type or options.expert_type == "Q4_K_M":
        return None
    return made_type(options.expert_type)
