"""`hetero-moe run-batch`"""

from pathlib import Path
from typing import Annotated

import typer

from hetero_moe.cli.flags import ModelChoice, with_flags
from hetero_moe.errors import InputError
from hetero_moe.options import ServeOptions
from hetero_moe.serving.served_model import ServedModel

_INPUT_HELP = "One request a line, in OpenAI's batch format."
_OUTPUT_HELP = "Gets each result as it finishes. Rows that it has already answered are skipped."


@with_flags
def run_batch(
    model: ModelChoice,
    input_file: Annotated[Path, typer.Option("--input-file", "-i", help=_INPUT_HELP)],
    output_file: Annotated[Path, typer.Option("--output-file", "-o", help=_OUTPUT_HELP)],
    options: ServeOptions,
) -> None:
    """Answer a file of requests. After a kill, the same command goes on where it was."""
    served = ServedModel(model.name, options)
    if options.own_rank().launched:
        raise InputError("run-batch starts its own ranks; run it without a launcher such as torchrun")
    if any(str(path).startswith(("http:/", "https:/")) for path in (input_file, output_file)):
        raise InputError("run-batch reads and writes files, and no URLs")
    from hetero_moe.api.batch import run  # this takes seconds to import

    run.run_batch(served, _or_stream(input_file, "/dev/stdin"), _or_stream(output_file, "/dev/stdout"))


def _or_stream(path: Path, stream: str) -> Path:
    return Path(stream) if str(path) == "-" else path
