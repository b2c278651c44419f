"""The command line of `serve` and of the commands with its flags. It may have been written for another program."""

import json
import re
from collections import defaultdict, deque
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import typer
from pydantic import ValidationError
from typer.core import TyperCommand

from hetero_moe.cli.config_file import defaults_from
from hetero_moe.cli.flags import section_of
from hetero_moe.compat import launch_flags
from hetero_moe.errors import InputError, ListedError
from hetero_moe.options import ServeOptions

_MODEL_OPTIONS = {"model_argument", "model", "model_path"}
_LISTS = {"allowed_media_domains", "api_key"}  # vLLM takes several values after each of these


def _is_flag(word: str) -> bool:
    return bool(re.match(r"--?[a-zA-Z]", word))


def _nested(keys: list[str], text: str) -> Any:
    """What vLLM makes of `--flag.a.b 1`, which is {"a": {"b": 1}}."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = text
    for key in reversed(keys):
        value = {key: value}
    return value


def _merged(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: _merged(old.get(key), value) for key, value in new.items()}
    return old + new if isinstance(old, list) and isinstance(new, list) else new


class _Reading:
    """Turns the words into our own flags, and finds all that is wrong with them, not only the first."""

    def __init__(self, context: Any, arguments: Iterable[str]) -> None:
        self._context = context
        self._left = deque(arguments)
        options = [each for each in context.command.get_params(context) if each.param_type_name == "option"]
        self._options = {flag: each for each in options for flag in (*each.opts, *each.secondary_opts)}
        self._given: set[str] = set()  # our options' names
        self._more_names: list[str] = []
        self._ending: list[str] = []  # `--`, and the words after it
        self._texts: dict[str, str] = {}  # each of our flags' last value
        self._entries: dict[str, dict[str, Any]] = {}  # what other flags add to the JSON objects of ours
        self.words: list[str] = []
        self.problems: list[str] = []
        self.other_flags: set[launch_flags.Flag] = set()
        while self._left:
            try:
                self._take(self._left.popleft())
            except InputError as error:
                self.problems.append(str(error))
        self._add_entries()
        self.words += self._ending

    def place_more_names(self, is_model_in_config: bool) -> None:
        """vLLM takes several names after one flag. If the model has not been named, the last is that."""
        names = self._more_names
        if names and not is_model_in_config and not self._given & _MODEL_OPTIONS:
            self.words.insert(0, names.pop())
        if names:
            self.words[:0] = ["--served-model-aliases", ",".join(names)]

    def _take(self, word: str) -> None:
        typed, equals, attached = word.partition("=")
        value = attached if equals else None
        name = typed.replace("_", "-")
        if word == "--":
            self._given.add("model_argument")
            self._ending = [word, *self._values(lambda _: True)]
        elif not _is_flag(word):
            self._given.add("model_argument")
            self.words.append(word)
        elif option := self._options.get(name):
            self._take_ours(option, name, value)
        elif flag := launch_flags.FLAGS.get(name.lstrip("-")):
            self._take_other(flag, typed, value)
        elif not self._take_dotted(typed, value):
            self._values()
            raise InputError(f"{typed} is not a flag{self._hint(name)}")

    def _hint(self, name: str) -> str:
        bare = name.lstrip("-")
        if bare.replace("-", "_") in ServeOptions.model_fields and f"--{bare}" not in self._options:
            return f" of {self._context.info_name}"
        meant = launch_flags.hint(bare, [flag[2:] for flag in self._options if flag.startswith("--")])
        return f"; did you mean --{meant}?" if meant else ""

    def _next_value(self) -> str:
        return self._left.popleft() if self._left and not _is_flag(self._left[0]) else ""

    def _values(self, is_value: Any = lambda word: not _is_flag(word)) -> list[str]:
        values = []
        while self._left and is_value(self._left[0]):
            values.append(self._left.popleft())
        return values

    def _take_ours(self, option: Any, name: str, value: str | None) -> None:
        self._given.add(option.name)
        if option.is_flag:
            self.words.append(name if value is None else f"{name}={value}")
            return
        if value is None and not self._left:
            raise InputError(f"{name} needs a value")
        value = self._left.popleft() if value is None else value
        if option.name == "served_model_name":
            self._more_names = self._values()
        if option.name in _LISTS and self._given & _MODEL_OPTIONS and (more := self._values()):
            if option.name == "api_key":
                raise InputError(f"{name} takes one key")
            value = ",".join([value, *more])
        if (spelled := launch_flags.VALUES.get(name, {}).get(value, value)) is not None:
            self._set(option, name, spelled)

    def _take_other(self, flag: launch_flags.Flag, typed: str, value: str | None) -> None:
        self.other_flags.add(flag)
        if value is None and flag.takes == "list":
            value = ",".join(self._values())
        elif value is None and flag.takes == "value":
            value = self._next_value()
        if value == "" and (flag.harmless or flag.becomes or flag.entry):
            raise InputError(f"{typed} needs a value")
        text = "True" if value is None else value
        if entry := flag.entry:
            try:
                self._note_entry(f"--{entry.option}", typed, {entry.key: entry.value(text)})
            except ValueError as error:
                raise InputError(f"{typed} {text}: {error}") from None
            return
        for name, ours in launch_flags.translate(flag, text, typed).items():
            self._set(self._own(f"--{name}", typed), typed, ours)

    def _take_dotted(self, typed: str, value: str | None) -> bool:
        """Returns whether it is one key of a flag that takes a JSON object, as in `--hf-overrides.rope_theta 1e6`."""
        base, *keys = typed.split(".")
        name = base.replace("_", "-")
        option = self._options.get(name)
        flag = launch_flags.FLAGS.get(name.lstrip("-"))
        takes_object = option.metavar == "JSON" if option else flag is not None and flag.takes == "value"
        if not keys or not takes_object:
            return False
        entries = _nested(keys, self._next_value() if value is None else value)
        if flag:
            self._take_other(flag, base, json.dumps(entries))
        else:
            self._note_entry(name, typed, entries)
        return True

    def _own(self, name: str, typed: str) -> Any:
        if name not in self._options:
            raise InputError(f"{typed} is not a flag of {self._context.info_name}")
        return self._options[name]

    def _note_entry(self, name: str, typed: str, entries: dict[str, Any]) -> None:
        self._own(name, typed)
        self._entries[name] = _merged(self._entries.get(name, {}), entries)

    def _add_entries(self) -> None:
        for name, entries in self._entries.items():
            option = self._options[name]
            whole = _merged(json.loads(self._texts.get(option.name, "{}")), entries)
            try:
                if name == "--rope-scaling" and not whole.keys() & {"rope_type", "type"}:
                    raise InputError("a scale or an original context needs --rope-scaling yarn or linear")
                self._set(option, name, json.dumps(whole))
            except InputError as error:
                self.problems.append(str(error))

    def _set(self, option: Any, typed: str, text: str) -> None:
        self._given.add(option.name)
        self._check(option, typed, text)
        self._texts[option.name] = text
        name = option.opts[0]
        self.words += [name if text != "False" else f"--no-{name[2:]}"] if option.is_flag else [name, text]

    def _check(self, option: Any, typed: str, text: str) -> None:
        try:
            value = option.process_value(self._context, [text] if option.multiple else text)
            if option.name in ServeOptions.model_fields and option.name != "rules":  # that file is read only once
                ServeOptions.model_validate({option.name: value})
        except typer.BadParameter as error:
            raise InputError(f"{typed}: {error.message.removeprefix('Value error, ')}") from None
        except ValidationError as error:
            raise InputError(f"{typed} {text}: {error.errors()[0]['msg'].removeprefix('Value error, ')}") from None


class LaunchCommand(TyperCommand):
    """It takes other programs' flags, and its defaults from --config. Its help has sections."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        reading = _Reading(ctx, args)
        if len(reading.problems) > 1:
            raise ListedError(f"{len(reading.problems)} flags cannot be taken:", reading.problems)
        if reading.problems:
            raise InputError(reading.problems[0])
        if path := self.make_parser(ctx).parse_args(list(reading.words))[0].get("config"):
            ctx.default_map = defaults_from(Path(path).expanduser(), ctx, reading.other_flags)
        reading.place_more_names("model_path" in (ctx.default_map or {}))
        return super().parse_args(ctx, reading.words)

    def help_sections(self, ctx: Any) -> dict[str, list[tuple[str, str]]]:
        """Each section's flags, with their help."""
        sections = defaultdict(list)
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                sections[section_of(str(parameter.name))].append(record)
        return sections

    def format_options(self, ctx: Any, formatter: Any) -> None:
        for title, records in self.help_sections(ctx).items():
            with formatter.section(title):
                formatter.write_dl(records)
