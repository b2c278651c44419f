"""Each family's markers for reasoning and tool calls, and the words in a chat template that give the family away."""

# ruff: noqa: RUF001  DeepSeek's markers have full-width bars

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from hetero_moe.text.formats import channels
from hetero_moe.text.formats.base import CallFormat
from hetero_moe.text.formats.headed import HeadedCalls
from hetero_moe.text.formats.json_object import ObjectCalls
from hetero_moe.text.formats.tagged import TaggedCalls

log = logging.getLogger(__name__)

F = TypeVar("F")


@dataclass(frozen=True)
class Thinking:
    open: str
    close: str
    around_answer: tuple[str, ...] = ()


THINK = Thinking("<think>", "</think>")
_GRANITE_3_2 = Thinking("Here is my thought process:", "Here is my response:")
_GRANITE_3_3 = replace(THINK, around_answer=("<response>", "</response>"))
CHANNELS = Thinking(channels.ANALYSIS, channels.NEXT_MESSAGE, around_answer=channels.ChannelCalls().markers)
_THINKING = {
    channels.ANALYSIS: CHANNELS,
    "<response></response>": _GRANITE_3_3,
    _GRANITE_3_2.open: _GRANITE_3_2,
    "think>": THINK,
}

DEEPSEEK_V3_1 = HeadedCalls(
    before="<｜tool▁calls▁begin｜>",
    open="<｜tool▁call▁begin｜>",
    after_name="<｜tool▁sep｜>",
    close="<｜tool▁call▁end｜>",
    after="<｜tool▁calls▁end｜>",
    inner=("<｜tool▁sep｜>",),
    ends_reasoning=True,
    is_ours_to_write=True,
)
DEEPSEEK_V3 = replace(
    DEEPSEEK_V3_1, before_name="function<｜tool▁sep｜>", after_name="\n```json\n", after_arguments="\n```", between="\n"
)
KIMI = HeadedCalls(
    before="<|tool_calls_section_begin|>",
    open="<|tool_call_begin|>",
    before_name="functions.",
    is_numbered=True,
    after_name="<|tool_call_argument_begin|>",
    close="<|tool_call_end|>",
    after="<|tool_calls_section_end|>",
    inner=("<|tool_call_argument_begin|>",),
    ends_reasoning=True,
    sorts_tools=True,
)
QWEN = ObjectCalls(open="<tool_call>\n", close="\n</tool_call>", between="\n", openers=("<tool_call>",))
GRANITE_3 = ObjectCalls(
    before="<|tool_call|>[",
    between=", ",
    after="]",
    openers=("<|tool_call|>", "<tool_call>"),  # the small models also spell it the second way
    closers=("</tool_call>",),
    is_ours_to_write=True,
)
GLM_4_7 = TaggedCalls(
    open="<tool_call>",
    name=("", ""),
    key=("<arg_key>", "</arg_key>"),
    value=("<arg_value>", "</arg_value>"),
    close="</tool_call>",
    inner=("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
)
GLM_4_5 = replace(
    GLM_4_7, name=("", "\n"), key=("<arg_key>", "</arg_key>\n"), value=("<arg_value>", "</arg_value>\n"), between="\n"
)
QWEN_CODER = TaggedCalls(
    open="<tool_call>",
    name=("\n<function=", ">\n"),
    key=("<parameter=", ">"),
    value=("\n", "\n</parameter>\n"),
    end="</function>",
    shortcuts=("<function=",),
    close="\n</tool_call>",
    between="\n",
)
MINIMAX_M2 = TaggedCalls(
    before="<minimax:tool_call>\n",
    open="<invoke",
    name=(' name="', '">\n'),
    key=('<parameter name="', '">'),
    value=("", "</parameter>\n"),
    close="</invoke>",
    between="\n",
    after="\n</minimax:tool_call>",
)
DSML = "｜DSML｜"  # one token, inside each tag
DEEPSEEK_V3_2 = TaggedCalls(
    before=f"<{DSML}function_calls>\n",
    open=f"<{DSML}invoke",
    name=(' name="', '">\n'),
    key=(f'<{DSML}parameter name="', '"'),
    kinds=(' string="true">', ' string="false">'),
    value=("", f"</{DSML}parameter>\n"),
    no_arguments="\n",
    close=f"</{DSML}invoke>",
    between="\n",
    after=f"\n</{DSML}function_calls>",
    inner=(DSML,),
    ends_reasoning=True,
)
DEEPSEEK_V4 = replace(DEEPSEEK_V3_2, before=f"<{DSML}tool_calls>\n", after=f"\n</{DSML}tool_calls>")
HARMONY = channels.ChannelCalls()
# A template gets the first format whose words are all in it.
_CALLS: list[tuple[tuple[str, ...], CallFormat]] = [
    ((channels.ANALYSIS,), HARMONY),
    ((DSML, "function_calls"), DEEPSEEK_V3_2),
    ((DSML,), DEEPSEEK_V4),
    (("<｜tool▁sep｜>", "```json"), DEEPSEEK_V3),
    (("<｜tool▁sep｜>",), DEEPSEEK_V3_1),
    (("<|tool_call_argument_begin|>",), KIMI),
    (("<minimax:tool_call>",), MINIMAX_M2),
    (("<tool_call>", "</arg_key><arg_value>"), GLM_4_7),
    (("<tool_call>", "<arg_key>"), GLM_4_5),
    (("<tool_call>", "<parameter="), QWEN_CODER),
    (("<|tool_call|>", "<|start_of_role|>"), GRANITE_3),
    (("<tool_call>", "arguments"), QWEN),  # also Granite 4 and Hermes
]
# Control tokens are hidden from a reply unless they are among these.
MARKERS = {THINK.open, THINK.close}.union(*(calls.markers for _, calls in _CALLS))

# vLLM's and SGLang's names for their parsers, without `_` and `-`. Where one name covers several of our formats, the
# template decides between them.
_CALL_PARSERS: dict[str, Sequence[CallFormat | None]] = {
    "deepseekv3": [DEEPSEEK_V3],
    "deepseekv31": [DEEPSEEK_V3_1],
    "deepseekv32": [DEEPSEEK_V3_2],
    "deepseekv4": [DEEPSEEK_V4],
    **dict.fromkeys(("openai", "gptoss"), (HARMONY,)),
    "kimik2": [KIMI],
    **dict.fromkeys(("glm", "glm45"), (GLM_4_5, GLM_4_7)),
    "glm47": [GLM_4_7],
    "minimaxm2": [MINIMAX_M2],
    **dict.fromkeys(("qwen3coder", "qwen3xml"), (QWEN_CODER,)),
    **dict.fromkeys(("hermes", "qwen", "qwen25", "qwen3json", "granite4"), (QWEN,)),
    "granite": [GRANITE_3],
    "none": [None],
}
_REASONING_PARSERS: dict[str, Sequence[Thinking | None]] = {
    **dict.fromkeys(("deepseekr1", "deepseekv3", "kimik2", "glm45", "glm47", "qwen3", "qwen3thinking"), (THINK,)),
    **dict.fromkeys(("minimax", "minimaxm2", "minimaxappendthink", "minimaxm2appendthink"), (THINK,)),
    **dict.fromkeys(("deepseekv32", "deepseekv4"), (THINK,)),
    **dict.fromkeys(("openaigptoss", "gptoss"), (CHANNELS,)),
    "granite": [_GRANITE_3_2, _GRANITE_3_3],
    "none": [None],
}


@dataclass(frozen=True)
class Parsers:
    """The operator's choices, which beat what a template suggests."""

    tool_calls: str | None = None
    reasoning: str | None = None

    def calls(self, template: str) -> CallFormat | None:
        return _chosen("--tool-call-parser", self.tool_calls, _CALL_PARSERS, calls_in(template))

    def thinking(self, template: str) -> Thinking | None:
        return _chosen("--reasoning-parser", self.reasoning, _REASONING_PARSERS, thinking_in(template))


def _chosen(flag: str, name: str | None, parsers: Mapping[str, Sequence[F]], guess: F) -> F:
    if name in (None, "auto"):
        return guess
    if not (formats := parsers.get(str(name).lower().replace("_", "").replace("-", ""))):
        log.warning("%s %s is not one of ours (%s), so the chat template decides", flag, name, ", ".join(parsers))
        return guess
    return guess if guess in formats else formats[0]


def thinking_in(template: str) -> Thinking | None:
    return next((thinking for words, thinking in _THINKING.items() if words in template), None)


def calls_in(template: str) -> CallFormat | None:
    return next((calls for words, calls in _CALLS if all(each in template for each in words)), None)
