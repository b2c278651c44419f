"""A model whose weights are fit to serve. obtain.py makes one from a name."""

from dataclasses import dataclass, field
from pathlib import Path

from hetero_moe.checkpoints.checkpoint import Checkpoint
from hetero_moe.checkpoints.merged import open_merged
from hetero_moe.checkpoints.sources import open_checkpoint
from hetero_moe.convert.rehearsal import open_rehearsal
from hetero_moe.models.hf_config import NO_OVERRIDES, Overrides
from hetero_moe.options import EngineOptions
from hetero_moe.weights.files import SourceFile

RANDOM_WEIGHTS = "the weights are random: the speeds are real, and the text is nonsense"


@dataclass(frozen=True)
class Servable:
    """A model as the server's processes pass it on. Each opens it for itself, and then calls `confirm`."""

    path: Path  # its folder or GGUF, which has the config and the tokenizer
    files: tuple[SourceFile, ...] = ()
    quantized: Path | None = None  # a copy to take the weights from
    rehearsal: EngineOptions | None = None  # if its weights are random: the options that choose their types
    overrides: Overrides = field(default_factory=dict)  # of its config

    @classmethod
    def of(
        cls, checkpoint: Checkpoint, quantized: Path | None = None, overrides: Overrides = NO_OVERRIDES
    ) -> "Servable":
        read = checkpoint.side_files if quantized else checkpoint.all_files
        files = tuple(SourceFile(file.path, file.stamp) for file in read)
        return cls(checkpoint.path, files, quantized, overrides=dict(overrides))

    def open(self) -> Checkpoint:
        if self.rehearsal:
            return open_rehearsal(self.path, self.rehearsal)
        if self.quantized:
            return open_merged(self.quantized, self.path, self.overrides)
        return open_checkpoint(self.path, overrides=self.overrides)

    def confirm(self) -> None:
        """Raises if the model's files have changed, since the processes may then have read different models."""
        for file in self.files:
            file.confirm()


def model_name(model: str, is_rehearsal: bool = False) -> str:
    """A hub id as it is; a path without its folders."""
    path = Path(model).expanduser()
    path = path.absolute().parent if path.name == "config.json" and path.is_file() else path
    name = path.absolute().name.removesuffix(".gguf") if path.exists() else model.rpartition("://")[2]
    return f"{name}-random-weights" if is_rehearsal else name
