"""A model's chat template, and what trying it out shows of its habits."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import SandboxedEnvironment

from hetero_moe.cancellation import stop_if_cancelled
from hetero_moe.errors import InputError
from hetero_moe.text import dialects
from hetero_moe.text.conversation import Json

# DeepSeek ships these models with a Python encoder and no template. By model_type, and by GGUF architecture.
_OURS = dict.fromkeys(("deepseek_v32", "deepseek32"), "deepseek_v32.jinja")
_OURS |= dict.fromkeys(("deepseek_v4", "deepseek4"), "deepseek_v4.jinja")


def our_template(architecture: object, is_0731: bool = False) -> str | None:
    """`is_0731` is for DeepSeek-V4 from that release on, which has other prompts for its efforts."""
    if not (name := _OURS.get(str(architecture))):
        return None
    return "{%- set is_0731 = true -%}\n" * is_0731 + Path(__file__).with_name(name).read_text("utf-8")


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    options = {name: options[name] for name in ("indent", "separators", "sort_keys") if name in options}
    return json.dumps(value, ensure_ascii=ensure_ascii, default=list, **options)  # `map` gives a generator


class _Sandbox(SandboxedEnvironment):
    """A template is a program of any complexity. Whatever it does to messages it does through these two."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        stop_if_cancelled()
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        stop_if_cancelled()
        return super().getitem(obj, argument)


def _compile(source: str) -> jinja2.Template:
    """transformers' dialect of Jinja, but with lists that can grow: Kimi's templates in GGUFs need that."""
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    sandbox.filters["tojson"] = _to_json
    sandbox.globals |= {"raise_exception": _refuse, "strftime_now": lambda format: datetime.now().strftime(format)}
    # These tags only mark spans for training.
    source = re.sub(r"(\{%-?\s*)(end)?generation\b", lambda tag: tag[1] + ("endif" if tag[2] else "if true"), source)
    try:
        return sandbox.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise InputError(f"the chat template is not valid Jinja: line {error.lineno}: {error.message}") from None


def _turns(*roles: str) -> list[Json]:
    return [{"role": role, "content": f"probe{number}"} for number, role in enumerate(roles)]


class Template:
    def __init__(self, source: str, special_tokens: Mapping[str, str], parsers: dialects.Parsers | None = None) -> None:
        source, parsers = source.removeprefix("\ufeff"), parsers or dialects.Parsers()
        self._source, self._template, self._special_tokens = source, _compile(source), special_tokens
        self.thinking, self.calls = parsers.thinking(source), parsers.calls(source)
        self.has_switch = self.mentions("thinking") or self.mentions("enable_thinking")
        # Many templates name the tags only to strip them from earlier turns, whether or not their model thinks. Those
        # of R1 and Kimi-K2-Thinking look the same, and are known by their family.
        family = dialects.calls_in(source) if dialects.thinking_in(source) else None
        self.always_thinks = family in (dialects.DEEPSEEK_V3, dialects.KIMI)
        # llama.cpp's copies of R1's template have gained a switch, which that program turns on by default.
        self._defaults = {"documents": None, **({"enable_thinking": True} if family is dialects.DEEPSEEK_V3 else {})}

        with_late_system = self._try(_turns("system", "user", "assistant", "system", "user")) or ""
        self.keeps_late_system = re.findall(r"probe(\d)", with_late_system) == list("01234")
        function = {"name": "probe_tool", "description": "", "parameters": {"type": "object", "properties": {}}}
        tools = [{"type": "function", "function": function}]
        with_tools = self._try(_turns("system", "user"), tools) or ""
        self.lists_tools = "probe_tool" in with_tools
        # Granite 3 explains calls only in the system message that it writes when there is none.
        self.explains_calls = bool(self.calls and self.calls.triggers[0] in with_tools)
        self.writes_calls = self.mentions("tool_calls") and not (self.calls and self.calls.is_ours_to_write)
        tried = [self._try(_turns("user")), self._try(_turns("system", "user", "assistant", "tool"))]
        prompts = [each for each in tried if each is not None]
        self.ignores_messages = bool(prompts) and not any(re.search(r"probe\d", each, re.I) for each in prompts)

    def mentions(self, variable: str) -> bool:
        return bool(re.search(rf"\b{variable}\b", self._source))

    def render(self, messages: Sequence[Json], tools: Sequence[Json], variables: Mapping[str, Any]) -> str:
        given = {"messages": messages, "tools": tools or None}
        try:
            return self._template.render({**self._defaults, **variables, **self._special_tokens, **given})
        except Exception as error:  # a template is a program, and can fail in any way
            raise InputError(f"the model's chat template refused these messages: {error}") from None

    def _try(self, messages: Sequence[Json], tools: Sequence[Json] = ()) -> str | None:
        try:
            return self.render(messages, tools, {"add_generation_prompt": True})
        except InputError:
            return None
