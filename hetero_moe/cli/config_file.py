"""`--config`: a YAML file of flags, or KTransformers' config.yaml."""

import difflib
import json
import logging
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import typer

from hetero_moe import foreign
from hetero_moe.errors import InputError, read_yaml

log = logging.getLogger(__name__)

# KTransformers' keys, and the flags that they stand for.
_NESTED = {
    "server.ip": "host",
    "server.port": "port",
    "server.api-key": "api-key",
    "attn.page-size": "page-size",
    "attn.chunk-size": "chunk-size",
    "async-server.max-batch-size": "max-batch-size",
    "user.force-think": "force-think",
    "model.type": "backend-type",
    "model.name": "model-name",
    "model.path": "model-path",
    **{
        f"model.{name}": name
        for name in ("gguf-path", "device", "cache-lens", "max-new-tokens", "use-cuda-graph", "temperature", "top-p")
    },
    "model.top-k": "top-k",
}
# KTransformers' sections and keys for features that do not exist here.
_IDLE = (
    "log.", "db.", "user.", "web.", "long-context.", "local-chat.", "kvc2.", "ext.cpu-infer",
    "async-server.sched-", "async-server.kvc2-",
)  # fmt: skip
_OBJECTS = ("hf-overrides", "rope-scaling", "default-chat-template-kwargs")  # flags that take JSON


def _typed(value: Any) -> Any:
    """Our YAML reader leaves every value as text. Inside an object, no flag says what its type is."""
    if isinstance(value, Mapping):
        return {key: _typed(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_typed(each) for each in value]
    is_plain = isinstance(value, str) and re.fullmatch(r"(?i)true|false|-?(0|[1-9]\d*)(\.\d+)?(e[+-]?\d+)?", value)
    return json.loads(value.lower()) if is_plain else value


def _entries(path: Path) -> Iterator[tuple[str, Any]]:
    settings = read_yaml(path) or {}
    if not isinstance(settings, Mapping):
        raise InputError(f"{path}: expected lines of the form `name: value`")
    for key, value in settings.items():
        if key == "version" and str(value) != "1":
            raise InputError(f"{path}: version {value!r} is not one that this release reads")
        spelled = str(key).replace("_", "-")
        if isinstance(value, Mapping) and (spelled in foreign.FLAGS or spelled in _OBJECTS):
            yield str(key), json.dumps(_typed(value))
        elif isinstance(value, list) and value and spelled == "served-model-name":
            yield from ((str(key), value[0]), ("served-model-aliases", value[1:]))
        elif isinstance(value, Mapping):
            yield from ((f"{key}.{name}", each) for name, each in value.items())
        elif key != "version":
            yield str(key), value


def defaults_from(path: Path, context: Any, given: set[foreign.Flag]) -> dict[str, Any]:
    options = {flag[2:]: each for each in context.command.params for flag in each.opts if flag.startswith("--")}
    del options["config"]
    defaults: dict[str, Any] = {}
    idle = []
    for key, value in sorted(_entries(path), key=lambda entry: "gguf" in entry[0]):  # weights beat a config folder
        spelled = key.replace("_", "-")
        name = _NESTED.get(spelled, spelled)
        if name in foreign.FLAGS:
            if value is not None and foreign.FLAGS[name] not in given:
                ours = foreign.translate(foreign.FLAGS[name], value, f"{path}: {key}")
                defaults |= {options[flag].name: text for flag, text in ours.items()}
        elif option := options.get("model-path" if name in ("model", "gguf-path") else name):  # any flag beats that
            if value is None or value == "":
                continue
            text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
            try:
                option.process_value(context, text)  # only to name the key in a complaint
            except typer.BadParameter as error:
                raise InputError(f"{path}: {key}: {error.message}") from None
            is_any_card = spelled == "model.device" and text.startswith("cuda")  # as KTransformers uses the word
            defaults[option.name] = "auto" if is_any_card else text
        elif spelled.startswith(_IDLE) or (
            value is None and any(each.startswith(f"{spelled}.") for each in (*_NESTED, *_IDLE))
        ):
            idle.append(key.partition(".")[0])
        else:
            near = difflib.get_close_matches(spelled, [*_NESTED, *options, *foreign.FLAGS], 1)
            hint = f"; did you mean {near[0].replace('-', '_')}?" if near else ""
            raise InputError(f"{path}: {key} is not a setting{hint}")
    if idle:
        log.info("%s: ignoring what has no meaning here under %s", path, ", ".join(dict.fromkeys(idle)))
    return defaults
