"""`--config`: a YAML file of flags, or KTransformers' config.yaml."""

import json
import logging
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import typer

from hetero_moe.compat import ktransformers_config, launch_flags
from hetero_moe.errors import InputError, read_yaml
from hetero_moe.options import HttpOptions
from hetero_moe.shipped import given_or_shipped

log = logging.getLogger(__name__)

# The flags that take JSON.
_OBJECTS = (
    "hf-overrides",
    "rope-scaling",
    "default-chat-template-kwargs",
    "override-generation-config",
    "mm-processor-kwargs",
)
_OF_THE_SERVER = set(HttpOptions.model_fields) - {"served_model_name", "served_model_aliases"}
_LISTED = f"{__name__}.models"  # a key in the context's `meta`


def _typed(value: Any) -> Any:
    """Our YAML reader leaves every value as text. Inside an object, no flag says what its type is."""
    if isinstance(value, Mapping):
        return {key: _typed(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_typed(each) for each in value]
    is_plain = isinstance(value, str) and re.fullmatch(r"(?i)true|false|-?(0|[1-9]\d*)(\.\d+)?(e[+-]?\d+)?", value)
    return json.loads(value.lower()) if is_plain else value


def _mapping(settings: Any, place: str) -> Mapping[str, Any]:
    if isinstance(settings, Mapping):
        return settings
    raise InputError(f"{place}: expected lines of the form `name: value`")


def _entries(settings: Mapping[str, Any], place: str) -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if key == "version" and str(value) != "1":
            raise InputError(f"{place}: version {value!r} is not one that this release reads")
        spelled = str(key).replace("_", "-")
        if isinstance(value, Mapping) and (spelled in launch_flags.FLAGS or spelled in _OBJECTS):
            yield str(key), json.dumps(_typed(value))
        elif isinstance(value, list) and value and spelled == "served-model-name":
            yield from ((str(key), value[0]), ("served-model-aliases", value[1:]))
        elif isinstance(value, Mapping):
            yield from ((f"{key}.{name}", each) for name, each in value.items())
        elif key != "version":
            yield str(key), value


def defaults_from(path: Path, context: Any, given: set[launch_flags.Flag]) -> dict[str, Any]:
    """The defaults of the command's flags. The settings of the file's `models` are left for `listed_models`."""
    settings = dict(_mapping(read_yaml(given_or_shipped(path, "configs")) or {}, str(path)))
    has_list = "models" in settings
    models = settings.pop("models", None)
    defaults = _defaults(settings, str(path), context, given)
    if not has_list:
        return defaults
    if context.command.name != "serve":
        raise InputError(f"{path}: only `serve` takes a list of models; name one, with its settings as flags")
    if "model_path" in defaults:
        raise InputError(f"{path}: name the models once: as `model` or under `models`")
    if not isinstance(models, Mapping) or not models:
        raise InputError(f"{path}: models: expected each model's name, with its settings indented below it")
    context.meta[_LISTED] = {
        str(name): _model_settings(str(name), entry, f"{path}: models: {name}", context, given)
        for name, entry in models.items()
    }
    return defaults


def listed_models(context: Any) -> dict[str, dict[str, Any]]:
    """Each model's own settings, by its name. Its path or hub id is `model_path`."""
    return dict(context.meta.get(_LISTED, {}))


def _model_settings(name: str, entry: Any, place: str, context: Any, given: set[launch_flags.Flag]) -> dict[str, Any]:
    entry = {"model": entry} if isinstance(entry, str | None) else _mapping(entry, place)
    settings = _defaults(entry, place, context, given)
    if "model_path" not in settings:
        raise InputError(f"{place}: needs `model`, with a path or a hub id")
    if "served_model_name" in settings:
        raise InputError(f"{place}: its name is {name}; more names go in served_model_aliases")
    if shared := _OF_THE_SERVER.intersection(settings):
        raise InputError(f"{place}: {min(shared)} is for the whole server, so put it at the top of the file")
    return settings | {"served_model_name": name}


def _defaults(settings: Mapping[str, Any], place: str, context: Any, given: set[launch_flags.Flag]) -> dict[str, Any]:
    options = {flag[2:]: each for each in context.command.params for flag in each.opts if flag.startswith("--")}
    del options["config"]
    defaults: dict[str, Any] = {}
    idle = []
    for key, value in sorted(
        _entries(settings, place), key=lambda entry: "gguf" in entry[0]
    ):  # weights beat a config folder
        spelled = key.replace("_", "-")
        name = ktransformers_config.FLAGS_BY_KEY.get(spelled, spelled)
        if name in launch_flags.FLAGS:
            if value is not None and launch_flags.FLAGS[name] not in given:
                ours = launch_flags.translate(launch_flags.FLAGS[name], value, f"{place}: {key}")
                defaults |= {options[flag].name: text for flag, text in ours.items()}
        elif option := options.get("model-path" if name in ("model", "gguf-path") else name):  # any flag beats that
            if value is None or value == "":
                continue
            text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
            try:
                option.process_value(context, text)  # only to name the key in a complaint
            except typer.BadParameter as error:
                raise InputError(f"{place}: {key}: {error.message}") from None
            defaults[option.name] = ktransformers_config.flag_value(spelled, text)
        elif ktransformers_config.is_idle(spelled, value):
            idle.append(key.partition(".")[0])
        else:
            meant = launch_flags.hint(spelled, [*ktransformers_config.FLAGS_BY_KEY, *options])
            hint = f"; did you mean {meant.replace('-', '_')}?" if meant else ""
            raise InputError(f"{place}: {key} is not a setting{hint}")
    if idle:
        log.info("%s: ignoring what has no meaning here under %s", place, ", ".join(dict.fromkeys(idle)))
    return defaults
