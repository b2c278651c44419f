"""Whether the HTTP process's work grows in line with its input: each case at a usual size, and at ten times that.

python -m tools.text_speed MODEL
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

from hetero_moe.engine.messages import Output, Sampling
from hetero_moe.serving.jobs import Job
from hetero_moe.serving.replies import Reply
from hetero_moe.text.conversation import Call, Conversation, Message
from hetero_moe.text.prompts.prompt import build_prompt
from hetero_moe.text.tokenizers.tokenizer import Tokenizer, load_tokenizer
from tests.dialects import FORMATS, TOOLS
from tests.fuzzing import syntax_of

Work = Callable[[], object]
PROSE = "The keeper climbed the stairs, and lit the lamp. "
CHINESE = "\U0001f98a\u5317\u4eac\u662f\u4e2d\u56fd\u7684\u9996\u90fd"


def prompt_work(tokenizer: Tokenizer, messages: list[Message]) -> Work:
    conversation = Conversation([Message("user", "Go."), *messages], TOOLS)
    return lambda: tokenizer.encode(build_prompt(tokenizer.template, tokenizer.escape, conversation).text)


def reversed_results(count: int) -> list[Message]:
    calls = [Call(f"id{number}", "save_note", json.dumps({"text": PROSE})) for number in range(count)]
    return [Message("assistant", calls=calls), *(Message("tool", PROSE, call_id=call.id) for call in reversed(calls))]


def reply_work(tokenizer: Tokenizer, family: str, text: str) -> Work:
    job = Job([1], Sampling(), stops=["STOP"], syntax=syntax_of(family), shows_controls=True)
    outputs = [Output(0, token) for token in tokenizer.encode(text, with_lead=False)]

    def work() -> None:
        reply = Reply(tokenizer, job, 0)
        for output in [*outputs, Output(0, 0, "stop")]:
            reply.push(output)

    return work


def cases(tokenizer: Tokenizer, size: int) -> dict[str, Work]:
    """At size 1,000, a reply has about 10,000 tokens."""

    def call(family: str, text: str) -> str:
        return FORMATS[family].write([("save_note", {"text": text, "count": 1})])

    replies = {
        "reasoning": ("QWEN", f"<think>{PROSE * size}</think>Yes."),
        "Chinese text": ("QWEN", CHINESE * size),
        "line breaks": ("QWEN", "\n " * 20 * size + "Yes."),
        "JSON arguments": ("QWEN", call("QWEN", PROSE * size)),
        "tagged arguments full of tags": ("QWEN_CODER", call("QWEN_CODER", "a </parameter> b\n" * size)),
        "many calls": ("GLM_4_7", call("GLM_4_7", "a") * (size // 4)),
        "calls drafted in a thought": ("QWEN", f"<think>{call('QWEN', 'a') * (size // 4)}</think>No."),
        "openers that start no call": ("QWEN", '<tool_call>{"a": ' * size),
    }
    return {
        "prompt: one long message": prompt_work(tokenizer, [Message("user", PROSE * 5 * size)]),
        "prompt: many turns": prompt_work(tokenizer, [Message("assistant", PROSE), Message("user", PROSE)] * size),
        "prompt: tool results in reverse": prompt_work(tokenizer, reversed_results(size)),
        **{f"reply: {name}": reply_work(tokenizer, *each) for name, each in replies.items()},
    }


def best_seconds(work: Work) -> float:
    times = []
    for _ in range(3):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


if __name__ == "__main__":
    tokenizer = load_tokenizer(Path(sys.argv[1]))
    usual, large = cases(tokenizer, 1000), cases(tokenizer, 10_000)
    for name in usual:
        small, big = best_seconds(usual[name]), best_seconds(large[name])
        print(f"{name}: {small:.3f} s, then {big:.2f} s: {big / small:.1f} times", flush=True)
