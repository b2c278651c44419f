"""Faults that the user can mend, and how they are worded."""

import json
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError


class InputError(Exception):
    """A bad file, flag or request. The message names the cause, and is shown without a traceback."""


class DeviceError(Exception):
    """A device has failed, and no later result of it can be trusted."""


def plain_message(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "out of memory"
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    return str(error)


def first_problem(error: ValidationError) -> str:
    """One line for a failed validation. Of a union's alternatives, it reports the one that matched furthest."""
    problems = error.errors()
    field = problems[0]["loc"][:1]
    problem = max((each for each in problems if each["loc"][:1] == field), key=lambda each: len(each["loc"]))
    place = ".".join(str(part) for part in problem["loc"] if "[" not in str(part) and part not in ("str", "int"))
    message = problem["msg"].removeprefix("Value error, ")
    return f"{place}: {message}" if place else message


def parse_json_object(data: bytes, origin: Path) -> dict[str, Any]:
    try:
        value = json.loads(data)  # given bytes, it copes with a BOM and with UTF-16
    except (ValueError, RecursionError) as error:
        raise InputError(f"{origin}: not valid JSON ({error})") from None
    if not isinstance(value, dict):
        raise InputError(f"{origin}: expected a JSON object")
    return value


def read_json_object(path: Path) -> dict[str, Any]:
    return parse_json_object(path.read_bytes(), path)


class _YamlLoader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """PyYAML would keep the last of two equal keys without a word."""
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} appears twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def read_yaml(path: Path) -> Any:
    try:
        return yaml.load(path.read_bytes(), _YamlLoader)  # given bytes, it copes with a BOM and with UTF-16
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: not valid YAML ({error.problem})") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid YAML in UTF-8 ({str(error).splitlines()[0]})") from None
