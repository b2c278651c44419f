"""gpt-oss's replies in channels, and the prompts that lead to them."""

import json

import pytest

from hetero_moe.text import dialects
from hetero_moe.text.conversation import Call, Constraint, Conversation, Message, ToolChoice
from hetero_moe.text.parsing.parser import Syntax
from hetero_moe.text.prompts.prompt import build_prompt
from hetero_moe.text.prompts.template import Template
from tests.dialects import ARGUMENTS, TOOLS
from tests.fuzzing import parse
from tests.text.test_parser import allows, loaded, vocabulary  # noqa: F401

SYNTAX = Syntax(dialects.CHANNELS, "optional", dialects.HARMONY, {tool.name: tool for tool in TOOLS})
NEXT = "<|end|><|start|>assistant"
THOUGHT, FINAL = f"<|channel|>analysis<|message|>Let me see.{NEXT}", "<|channel|>final<|message|>"
JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
CALLS = [
    f"<|channel|>commentary to=functions.save_note <|constrain|>json<|message|>{JSON}",
    f" to=functions.save_note<|channel|>commentary json<|message|>{JSON}",
]
TEMPLATE = Template(
    "{# <|channel|>analysis<|message|> #}{{ reasoning_effort }} {{ tools | tojson }}{% for m in messages %}"
    "[{{ m.role }} {{ m.thinking }} {{ m.content }} {{ m.tool_calls[0].function.name if m.tool_calls }}]{% endfor %}"
    + NEXT,
    {},
)


def prompt(*messages, **options):
    return build_prompt(TEMPLATE, lambda value: value, Conversation([Message("user", "Hi"), *messages], **options))


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        (f"{THOUGHT}{FINAL}Yes, to=me <b>.", ("Let me see.", "Yes, to=me <b>.", [])),
        (f"{FINAL} Yes.\n", ("", " Yes.\n", [])),
        ("tomorrow", ("", "tomorrow", [])),
        *((THOUGHT + call, ("Let me see.", "", [("save_note", ARGUMENTS)])) for call in CALLS),
        (f"<|channel|>commentary<|message|>On it.{NEXT}{CALLS[0]}", ("", "On it.", [("save_note", ARGUMENTS)])),
        ("<|channel|>analysis to=functions.clock.now code<|message|>{}", ("", "", [("clock.now", {})])),
        (f"<|channel|>analysis<|message|>a{FINAL}b", ("a", "b", [])),
    ],
)
def test_a_reply_reads_the_same_wherever_it_is_cut(text, parts):
    for pieces in [list(text), *([text[:at], text[at:]] for at in range(len(text)))]:
        reasoning, words, calls = parse(SYNTAX, pieces)
        assert (reasoning, words, loaded(calls)) == parts


def test_a_cut_reply_shows_no_heading_and_no_whole_call():
    text = THOUGHT + CALLS[0]
    for stop in range(len(text)):
        _, words, calls = parse(SYNTAX, [text[:stop]], "length")
        assert not words and not any(is_whole for _, _, is_whole in calls)


def test_grammars_hold_calls_and_answers_to_their_channels(vocabulary):  # noqa: F811
    forced = prompt(tools=TOOLS, choice=ToolChoice("required")).grammar
    some = prompt(tools=TOOLS, choice=ToolChoice(among=["save_note"])).grammar
    choice = prompt(constraint=Constraint("choice", ["yes"])).grammar
    texts = [THOUGHT + CALLS[0], CALLS[1], CALLS[0].replace("12", "120"), f"{THOUGHT}{FINAL}yes", f"{FINAL}no", "yes"]
    allowed = [[int(allows(vocabulary, grammar, text)) for text in texts] for grammar in (forced, some, choice)]
    assert allowed == [[1, 1, 0, 0, 0, 0], [1, 1, 0, 1, 1, 0], [0, 0, 0, 1, 0, 0]]


def test_thinking_off_is_an_empty_thought_and_a_begun_reply_is_on_the_final_channel():
    off = prompt(thinking=False)
    assert off.text.startswith("low") and off.text.endswith(f"<|channel|>analysis<|message|>{NEXT}")
    begun = prompt(Message("assistant", "Well"), continues=True)
    assert begun.text.endswith(f"{NEXT}{FINAL}Well") and parse(begun.syntax, ", yes") == ("", ", yes", [])


def test_each_earlier_call_stands_before_its_own_result():
    turn = Message("assistant", "On it.", "Hm.", [Call("1", "save_note", "{}"), Call("2", "clock.now", "{}")])
    text = prompt(turn, Message("tool", "b", call_id="2"), Message("tool", "a", call_id="1"), tools=TOOLS).text
    assert "[assistant Hm.\n\nOn it.  save_note][tool  a ][assistant   clock.now][tool  b ]" in text
