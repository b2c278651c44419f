"""Command lines from the classes in options.py."""

import functools
import inspect
from collections.abc import Callable
from inspect import Parameter
from typing import Annotated, Any

import typer
from pydantic import Field, ValidationError
from pydantic.fields import FieldInfo

from hetero_moe.errors import InputError, first_problem
from hetero_moe.options import Cli, Options


class ModelChoice(Options, frozen=True):
    """The ways to name a model."""

    model_argument: Annotated[str | None, Cli(metavar="[MODEL]", positional=True)] = Field(
        default=None, description="The same as --model."
    )
    model: Annotated[str | None, Cli(("--gguf-path",))] = Field(
        default=None, description="A merged folder, a GGUF, a folder of safetensors, or a hub id."
    )
    # KTransformers takes the config from here and the weights from --gguf_path, so any other name beats this one.
    model_path: Annotated[str | None, Cli(hidden=True)] = None

    @property
    def is_given(self) -> bool:
        return bool(self.model_argument or self.model or self.model_path)

    @property
    def name(self) -> str:
        name = self.model_argument or self.model or self.model_path
        if not name or (self.model_argument and self.model):
            raise InputError("name the model once: as MODEL or with --model")
        return name


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces each parameter whose type is an `Options` class with one flag for each of its fields."""
    groups: dict[str, type[Options]] = {}
    parameters: list[Parameter] = []
    for parameter in inspect.signature(command).parameters.values():
        if isinstance(group := parameter.annotation, type) and issubclass(group, Options):
            groups[parameter.name] = group
            parameters += [_parameter(name, field) for name, field in group.model_fields.items()]
        else:
            parameters.append(parameter)
    # Python wants the parameters without defaults first.
    signature = inspect.Signature(sorted(parameters, key=lambda each: each.default is not Parameter.empty))

    @functools.wraps(command)
    def run(*positional: Any, **named: Any) -> None:
        values = signature.bind(*positional, **named).arguments
        options = {name: _take(group, values) for name, group in groups.items()}
        command(**options, **values)

    run.__signature__ = signature  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run


def _parameter(name: str, field: FieldInfo) -> Parameter:
    cli = next((each for each in field.metadata if isinstance(each, Cli)), Cli())
    flag = "--" + name.replace("_", "-")
    if field.annotation is bool:
        flag += f"/--no-{flag[2:]}"

    def limit(kind: str) -> Any:
        return next((getattr(each, kind) for each in field.metadata if hasattr(each, kind)), None)

    shown: dict[str, Any] = {"help": field.description, "metavar": cli.metavar, "hidden": cli.hidden}
    if cli.positional:
        declaration = typer.Argument(show_default=False, **shown)
    else:
        declaration = typer.Option(flag, *cli.aliases, min=limit("ge"), max=limit("le"), envvar=cli.envvar, **shown)
    value_type, default = (cli.typed_as | None, None) if cli.typed_as else (field.annotation, field.default)
    annotation = Annotated[value_type, declaration]  # type: ignore[valid-type]
    return Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=default, annotation=annotation)


def _take(group: type[Options], values: dict[str, Any]) -> Options:
    """Moves the group's own values out of `values`. None stands for a flag that was not given."""
    given = {name: value for name in group.model_fields if (value := values.pop(name, None)) is not None}
    try:
        return group(**given)
    except ValidationError as error:
        raise InputError(first_problem(error)) from None
