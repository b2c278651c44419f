"""From the name of a model to weights that are fit to serve."""

from dataclasses import dataclass
from pathlib import Path

from hetero_moe.checkpoints.checkpoint import Checkpoint
from hetero_moe.checkpoints.merged import open_merged
from hetero_moe.checkpoints.sources import open_checkpoint
from hetero_moe.convert.hubs import locate
from hetero_moe.convert.quantize_cache import quantized_copy
from hetero_moe.errors import InputError
from hetero_moe.models.hf_config import read_config
from hetero_moe.options import EngineOptions
from hetero_moe.progress import Progress
from hetero_moe.weights.files import SourceFile


@dataclass(frozen=True)
class Servable:
    """A model as the server's processes pass it on. Each opens it for itself, and then calls `confirm`."""

    path: Path  # its folder or GGUF, which has the config and the tokenizer
    files: tuple[SourceFile, ...] = ()
    quantized: Path | None = None  # a copy to take the weights from

    @classmethod
    def of(cls, checkpoint: Checkpoint, quantized: Path | None = None) -> "Servable":
        files = tuple(SourceFile(file.path, file.stamp) for file in checkpoint.all_files)
        return cls(checkpoint.path, files, quantized)

    def open(self) -> Checkpoint:
        return open_merged(self.quantized, read_config(self.path)) if self.quantized else open_checkpoint(self.path)

    def confirm(self) -> None:
        """Raises if the model's files have changed, since the processes may then have read different models."""
        for file in self.files:
            file.confirm()


def servable(model: str, options: EngineOptions, on_quantizing: Progress | None = None) -> Servable:
    """Downloads and quantizes the model if need be."""
    checkpoint = open_checkpoint(locate(model))
    checkpoint.spec.shard(options.first_rank())  # a cut that cannot be made is refused before hours of quantizing
    if options.quantization == "none" and not checkpoint.kind.is_float:
        raise InputError(f"--quantization none needs a float checkpoint, but {checkpoint.path} is {checkpoint.kind}")
    if options.quantization == "none" or not checkpoint.kind.is_float:
        return Servable.of(checkpoint)
    is_local = Path(model).expanduser().exists()
    origin = str(checkpoint.path.resolve()) if is_local else model
    return Servable.of(checkpoint, quantized_copy(checkpoint, origin, options.threads, on_quantizing))


def model_name(model: str) -> str:
    """A hub id as it is; a path without its folders."""
    path = Path(model).expanduser()
    return path.absolute().name.removesuffix(".gguf") if path.exists() else model
