"""Flags that several commands have, and that are no option of the product itself."""

from typing import Annotated

from typer import Option

Overwrite = Annotated[bool, Option("--overwrite", help="Replace a model that the output folder already holds.")]
