"""gpt-oss's replies in channels, and the prompts that lead to them."""

import json
import random

import pytest

from hetero_moe.text import dialects
from hetero_moe.text.conversation import Call, Constraint, Conversation, Message, Tool, ToolChoice
from hetero_moe.text.parsing.parser import Syntax
from hetero_moe.text.prompts.prompt import build_prompt
from hetero_moe.text.prompts.template import Template
from tests.dialects import ARGUMENTS, LIKE_GPT_OSS, TOOLS
from tests.fuzzing import mutated, parse
from tests.text.test_parser import allows, loaded, vocabulary  # noqa: F401

SYNTAX = Syntax(dialects.CHANNELS, "optional", dialects.HARMONY, {tool.name: tool for tool in TOOLS})
NEXT = "<|end|><|start|>assistant"
THOUGHT, FINAL = f"<|channel|>analysis<|message|>Let me see.{NEXT}", "<|channel|>final<|message|>"
JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
CALLS = [
    f"<|channel|>commentary to=functions.save_note <|constrain|>json<|message|>{JSON}",
    f" to=functions.save_note<|channel|>commentary json<|message|>{JSON}",
]


def prompt(*messages, is_operators=False, **options):
    template = Template(LIKE_GPT_OSS, {}, is_operators=is_operators)
    return build_prompt(template, lambda value: value, Conversation([Message("user", "Hi"), *messages], **options))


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
        # Broken headings
        (f"<|channel|>??{NEXT}{CALLS[0]}", ("", "", [("save_note", ARGUMENTS)])),
        (f"<|channel|>commentary to=assistant<|channel|>?{NEXT}{THOUGHT}{FINAL}Yes.", ("Let me see.", "Yes.", [])),
        (f"<|channel|>commentary to=assistant{CALLS[0]}", ("", "", [("save_note", ARGUMENTS)])),
        (f"<|channel|>analysis We know {{this}}.{NEXT}{FINAL}Yes.", ("We know {this}.", "Yes.", [])),
        (f"<|channel|>analysis{FINAL}Yes.", ("", "Yes.", [])),
        (f"{THOUGHT}<|channel|>final Yes.", ("Let me see.", "Yes.", [])),
        (CALLS[0].replace("<|message|>", " "), ("", "", [("save_note", ARGUMENTS)])),
        (CALLS[0].replace("functions.", ""), ("", "", [("save_note", ARGUMENTS)])),
        (CALLS[0].removesuffix("}"), ("", "", [("save_note", ARGUMENTS)])),
        ("<|channel|>analysis to=python code<|message|>print(1)", ("print(1)", "", [])),
        ('<|channel|>analysis to=browser.search code<|message|>{"query": "a"}', ('{"query": "a"}', "", [])),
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
    assert "Reasoning: low" in off.text and off.text.endswith(f"<|channel|>analysis<|message|>{NEXT}")
    begun = prompt(Message("assistant", "Well"), continues=True)
    assert begun.text.endswith(f"{NEXT}{FINAL}Well") and parse(begun.syntax, ", yes") == ("", ", yes", [])


ROUND = [
    Message("assistant", "On it.", "Hm.", [Call("1", "save_note", '{"a":1}'), Call("2", "clock.now", "")]),
    Message("tool", "b", call_id="2"),
    Message("tool", 'a "1"\n2', call_id="1"),
]


def test_a_history_is_written_as_harmony_writes_it():
    """tools/harmony_prompts.py compares this test's kind, and the next's, with the makers' library."""
    call = "<|start|>assistant to=functions.{}<|channel|>commentary <|constrain|>json<|message|>{}<|call|>"
    result = "<|start|>functions.{} to=assistant<|channel|>commentary<|message|>{}<|end|>"
    reasoning = "<|start|>assistant<|channel|>analysis<|message|>Hm.<|end|>"
    assert prompt(*ROUND).text == "".join(
        [
            "<|start|>system<|message|>Reasoning: medium<|end|><|start|>user<|message|>Hi<|end|>",
            reasoning,
            "<|start|>assistant<|channel|>commentary<|message|>On it.<|end|>",
            call.format("save_note", '{"a":1}'),
            call.format("clock.now", "{}"),
            result.format("save_note", 'a "1"\n2'),
            result.format("clock.now", "b"),
            "<|start|>assistant",
        ]
    )
    assert reasoning not in prompt(*ROUND, Message("assistant", "Done."), Message("user", "More.")).text


def test_tools_are_declared_as_harmony_declares_them():
    edit = {"type": "object", "properties": {"old_text": {"type": "string"}}, "required": ["old_text"]}
    properties = {
        "days": {"type": "integer", "enum": [1, 3], "default": 1, "description": "How many"},
        "unit": {"type": "string", "enum": ["m", "ft"], "default": None},
        "size": {"oneOf": [{"type": "integer"}, {"type": "string"}], "default": 3},
        "edits": {"type": "array", "items": edit},
    }
    text = prompt(tools=[Tool("f", "Does it.", {"type": "object", "properties": properties}), TOOLS[1]]).text
    assert text.split("<|end|>")[:2] == [
        "<|start|>system<|message|>Reasoning: medium, with tools",
        "<|start|>developer<|message|># Tools\n\n## functions\n\nnamespace functions {\n\n"
        "// Does it.\n"
        "type f = (_: {\n"
        "// How many\n"
        "days?: number, // default: 1\n"
        'unit?: "m" | "ft", // default: null\n'
        "// default: 3\n"
        "size?:\n | number\n | string\n,\n"
        "edits?: {\n    old_text: string,\n    }[],\n"
        "}) => any;\n\n"
        "// Tells the time.\n"
        "type clock.now = () => any;\n\n"
        "} // namespace functions",
    ]


def test_any_schema_can_be_declared():
    for seed in range(200):
        if isinstance(schema := mutated(random.Random(seed), TOOLS[0].parameters), dict):
            assert "type f = (" in prompt(tools=[Tool("f", "", schema)]).text


def test_an_operators_template_is_obeyed_and_given_each_call_before_its_own_result():
    text = prompt(*ROUND, tools=TOOLS, is_operators=True).text
    assert '[assistant Hm.\n\nOn it.  save_note][tool  a "1"\n2 ][assistant   clock.now][tool  b ]' in text
