"""The `serve` command that goes with a `plan` command."""

import shlex
from collections.abc import Iterator
from typing import Any

from typer.main import get_current_context  # type: ignore[attr-defined]

from hetero_moe.errors import printable
from hetero_moe.options import ServeOptions
from hetero_moe.planning.remedies import Changes

OTHER_FILE = "FILE"  # stands for weights that the user has yet to find
# A key is not printed. This makes the shell stop if the variable is not set, so that no open server is started.
_KEY = '--api-key "${HETERO_MOE_API_KEY:?}"'


def serve_line(model: str, changes: Changes | None = None, has_own_types: bool = False) -> str:
    """With the flags that were typed, each once and under its own name. `changes` replace or join them.
    `has_own_types` says that the model is quantized already, and so would refuse an --expert-type."""
    flags = _typed_flags() | (changes or {})
    if has_own_types:
        flags.pop("expert_type", None)
        if _is_in_config_file("expert_type"):
            flags["expert_type"] = "auto"  # a flag beats the file
    key = [_KEY] if flags.pop("api_key", None) else []
    words = [word for name, value in flags.items() for word in _words(name, value)]
    return printable(" ".join([shlex.join(["hetero-moe", "serve", model, *words]), *key]))


def _typed_flags() -> dict[str, Any]:
    """Those of a config file are left out, since --config is among these."""
    if not (context := get_current_context(silent=True)):
        return {}
    sources = {name: context.get_parameter_source(name) for name in context.params if name in ServeOptions.model_fields}
    return {name: context.params[name] for name, source in sources.items() if source and source.name == "COMMANDLINE"}


def _is_in_config_file(name: str) -> bool:
    context = get_current_context(silent=True)
    return bool(context and name in (context.default_map or {}))


def _words(name: str, value: Any) -> Iterator[str]:
    flag = name.replace("_", "-")
    if isinstance(value, bool):
        yield f"--{flag}" if value else f"--no-{flag}"
    else:
        yield from (f"--{flag}", str(value))
