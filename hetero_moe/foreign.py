"""KTransformers' and vLLM's flags that set nothing here: each is accepted with a notice, or refused with the reason."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass

from hetero_moe.errors import InputError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Flag:
    why: str
    harmless: tuple[str, ...] | None = None  # the values that ask for nothing that we cannot do; None for any
    is_switch: bool = False


_PAGES = Flag("pages hold 128 tokens, and the NPU's attention takes only 16 or 128", ("16", "128"))
FLAGS = {
    "data-parallel-size": Flag("replicas are separate servers; put vllm-router in front of them", ("1",)),
    **dict.fromkeys(("page-size", "block-size"), _PAGES),
    "enable-auto-tool-choice": Flag("tool calls are always parsed", is_switch=True),
    "enable-prompt-tokens-details": Flag("replies always report cached tokens", is_switch=True),
    **dict.fromkeys(("additional-config", "compilation-config"), Flag("decode graphs need no settings")),
    "backend-type": Flag("there is one engine, and it batches"),
    "architectures": Flag("the architecture comes from the model's files"),
    "kv-cache-dtype": Flag("the KV cache has 16 bits", ("auto",)),
    "trust-remote-code": Flag("no code from a model's folder is ever run", is_switch=True),
    "enable-chunked-prefill": Flag("prefill is always chunked", is_switch=True),
}


def judge(flag: Flag, value: object, label: str) -> None:
    if flag.harmless is not None and str(value) not in flag.harmless:
        raise InputError(f"{label}{'' if flag.is_switch else f' {value}'} cannot be honoured: {flag.why}")
    log.info("%s has no effect: %s", label, flag.why)


def judge_arguments(function: str, arguments: Mapping[str, object]) -> None:
    """The same flags, as a Python function's keywords."""
    for name, value in arguments.items():
        if not (flag := FLAGS.get(name.replace("_", "-"))):
            raise TypeError(f"{function}() got an unexpected keyword argument {name!r}")
        judge(flag, value, name)


def take_foreign(arguments: list[str]) -> tuple[list[str], set[Flag]]:
    """Judges these flags, and returns the other arguments and the flags that were given."""
    rest, given, remaining = [], set(), iter(arguments)
    for argument in remaining:
        name, equals, value = argument.partition("=")
        if not name.startswith("--") or not (flag := FLAGS.get(name[2:].replace("_", "-"))):
            rest.append(argument)
            continue
        if not equals and not (value := "True" if flag.is_switch else next(remaining, "")):
            raise InputError(f"{name} needs a value")
        judge(flag, value, name)
        given.add(flag)
    return rest, given
