"""KTransformers' and vLLM's flags that set nothing here: each is accepted with a notice, or refused with the reason."""

import logging
from dataclasses import dataclass

from hetero_moe.errors import InputError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Flag:
    why: str
    harmless: tuple[str, ...] | None = None  # the values that ask for nothing that we cannot do; None for any
    is_switch: bool = False


_ONE_CARD = Flag("this release drives one card", ("1",))
_PAGES = Flag("pages hold 128 tokens, and the NPU's attention takes only 16 or 128", ("16", "128"))
_PER_REQUEST = Flag("each request sets this for itself", ())
FLAGS = {
    **dict.fromkeys(("tp", "tensor-parallel-size", "pipeline-parallel-size", "data-parallel-size"), _ONE_CARD),
    **dict.fromkeys(("page-size", "block-size"), _PAGES),
    **dict.fromkeys(("temperature", "top-p", "top-k"), _PER_REQUEST),
    **dict.fromkeys(("additional-config", "compilation-config"), Flag("decode graphs need no settings")),
    "seed": Flag(_PER_REQUEST.why),
    "backend-type": Flag("there is one engine, and it batches"),
    "architectures": Flag("the architecture comes from the model's files"),
    "kv-cache-dtype": Flag("the KV cache has 16 bits", ("auto",)),
    "trust-remote-code": Flag("no code from a model's folder is ever run", is_switch=True),
    "enable-chunked-prefill": Flag("prefill is always chunked", is_switch=True),
    "enable-prefix-caching": Flag("this release has no prefix cache; replies are the same without", is_switch=True),
    "no-enable-prefix-caching": Flag("this release has no prefix cache", is_switch=True),
    "enable-expert-parallel": Flag(_ONE_CARD.why, ("False",), is_switch=True),
    "force-think": Flag("the chat template alone decides how a reply opens", ("False",), is_switch=True),
}


def judge(flag: Flag, value: object, label: str) -> None:
    if flag.harmless is not None and str(value) not in flag.harmless:
        raise InputError(f"{label}{'' if flag.is_switch else f' {value}'} cannot be honoured: {flag.why}")
    log.info("%s has no effect: %s", label, flag.why)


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
