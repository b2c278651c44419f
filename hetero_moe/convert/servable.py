"""From the name of a model to weights that are fit to serve."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import cast, get_args

from hetero_moe.checkpoints.checkpoint import Checkpoint
from hetero_moe.checkpoints.merged import open_merged
from hetero_moe.checkpoints.sources import open_checkpoint
from hetero_moe.convert.estimate import bare_config
from hetero_moe.convert.hubs import locate, locate_config
from hetero_moe.convert.quantize_cache import quantized_copy
from hetero_moe.convert.rehearsal import open_rehearsal
from hetero_moe.errors import InputError
from hetero_moe.options import EngineOptions, MadeType
from hetero_moe.progress import Progress
from hetero_moe.weights.files import SourceFile

log = logging.getLogger(__name__)

RANDOM_WEIGHTS = "the weights are random: the speeds are real, and the text is nonsense"


@dataclass(frozen=True)
class Servable:
    """A model as the server's processes pass it on. Each opens it for itself, and then calls `confirm`."""

    path: Path  # its folder or GGUF, which has the config and the tokenizer
    files: tuple[SourceFile, ...] = ()
    quantized: Path | None = None  # a copy to take the weights from
    rehearsal: EngineOptions | None = None  # if its weights are random: the options that choose their types

    @classmethod
    def of(cls, checkpoint: Checkpoint, quantized: Path | None = None) -> "Servable":
        files = tuple(SourceFile(file.path, file.stamp) for file in checkpoint.all_files)
        return cls(checkpoint.path, files, quantized)

    def open(self) -> Checkpoint:
        if self.rehearsal:
            return open_rehearsal(self.path, self.rehearsal)
        return open_merged(self.quantized, self.path) if self.quantized else open_checkpoint(self.path)

    def confirm(self) -> None:
        """Raises if the model's files have changed, since the processes may then have read different models."""
        for file in self.files:
            file.confirm()


def servable(model: str, options: EngineOptions, on_quantizing: Progress | None = None) -> Servable:
    """Downloads and quantizes the model if need be."""
    if options.load_format == "dummy":
        log.warning("this is a rehearsal, in which %s", RANDOM_WEIGHTS)
        return Servable(locate_config(model), rehearsal=options)
    path = locate(model)
    if path.is_file() and bare_config(path):
        raise InputError(f"{path} is a config and has no weights; --load-format dummy rehearses it with random ones")
    checkpoint = open_checkpoint(path)
    checkpoint.spec.shard(options.first_rank())  # a cut that cannot be made is refused before hours of quantizing
    if options.quantization == "none" and not checkpoint.kind.is_float:
        raise InputError(f"--quantization none needs a float checkpoint, but {checkpoint.path} is {checkpoint.kind}")
    expert_type = _type_to_make(checkpoint, options.expert_type)
    if options.quantization == "none" or not checkpoint.kind.is_float:
        return Servable.of(checkpoint)
    is_local = Path(model).expanduser().exists()
    origin = str(checkpoint.path.resolve()) if is_local else model
    return Servable.of(checkpoint, quantized_copy(checkpoint, origin, options.threads, on_quantizing, expert_type))


def _type_to_make(checkpoint: Checkpoint, wanted: str | None) -> MadeType | None:
    """None for the default."""
    if wanted and not checkpoint.kind.is_float:
        raise InputError(f"--expert-type needs a float checkpoint, but {checkpoint.path} is {checkpoint.kind}")
    if wanted and wanted not in get_args(MadeType):
        made = ", ".join(get_args(MadeType))
        raise InputError(f"--expert-type {wanted}: we quantize only to {made}; fetch a file of that type instead")
    return None if wanted == "Q4_K_M" else cast(MadeType | None, wanted)


def model_name(model: str, is_rehearsal: bool = False) -> str:
    """A hub id as it is; a path without its folders."""
    path = Path(model).expanduser()
    path = path.absolute().parent if path.name == "config.json" and path.is_file() else path
    name = path.absolute().name.removesuffix(".gguf") if path.exists() else model
    return f"{name}-random-weights" if is_rehearsal else name
