"""Checks our chat templates for DeepSeek-V3.2 and V4 against the encoders that their makers ship in place of one.

python -m tools.deepseek_encoders FOLDER  # which has encoding_dsv32.py and encoding_dsv4.py
"""

import importlib
import itertools
import json
import re
import sys
from typing import Any

from hetero_moe.text.conversation import Call, Conversation, Message
from hetero_moe.text.prompts.prompt import build_prompt
from hetero_moe.text.prompts.template import Template, our_template
from tests.dialects import CALLS, TOOLS

GIVEN = [Call(f"id{at}", name, json.dumps(each, ensure_ascii=False)) for at, (name, each) in enumerate(CALLS)]
CHAT = [Message("system", "Be brief."), Message("user", "你好"), Message("assistant", "Hi.", reasoning="Greet.")]
ROUND = [
    Message("assistant", calls=GIVEN, reasoning="Call."),
    *(Message("tool", "ok", call_id=each.id) for each in GIVEN),
]
LATER = [Message("assistant", "Done.", reasoning="Say so."), Message("user", "Thanks.")]
ASKED = [*CHAT, Message("user", "Note the time.")]
CASES = [(CHAT[1:2], ()), (ASKED, ()), (ASKED, TOOLS), ([*ASKED, *ROUND], TOOLS), ([*ASKED, *ROUND, *LATER], TOOLS)]


def for_encoder(message: Message) -> dict[str, Any]:
    calls = [{"id": each.id, "function": {"name": each.name, "arguments": each.arguments}} for each in message.calls]
    own = {"reasoning_content": message.reasoning, "tool_calls": calls, "tool_call_id": message.call_id}
    return {"role": message.role, "content": message.text, **own}


def check(family: str, encoder: Any) -> None:
    template = Template(our_template(family) or "", {"bos_token": encoder.bos_token})
    for (messages, tools), thinks in itertools.product(CASES, (False, True)):
        theirs = [*map(for_encoder, messages)]
        theirs[0]["tools"] = [
            {"function": {"name": each.name, "description": each.description, "parameters": each.parameters}}
            for each in tools
        ]
        want = encoder.encode_messages(theirs, "thinking" if thinks else "chat")
        got = build_prompt(template, lambda value: value, Conversation(messages, tools, thinking=thinks)).text
        if family == "deepseek_v32":  # SGLang's copy has lost the blank lines in the words about tools
            got, want = (re.sub("\n+", "\n", each) for each in (got, want))
        if got != want:
            at = next(at for at, pair in enumerate(itertools.zip_longest(got, want)) if pair[0] != pair[1])
            raise SystemExit(f"{family}: we write {got[at - 40 : at + 80]!r}, and they {want[at - 40 : at + 80]!r}")
    print(f"{family}: {2 * len(CASES)} prompts are the encoder's")


if __name__ == "__main__":
    sys.path.append(sys.argv[1])
    check("deepseek_v4", importlib.import_module("encoding_dsv4"))
    check("deepseek_v32", importlib.import_module("encoding_dsv32"))
