"""Making any history acceptable to a chat template.

A client resends its history, so whatever is refused once is refused for ever, and agents cut theirs anywhere. No text
is dropped here. A history that the template takes as it is stays as it is, and so does its cached prefix.
"""

import itertools
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from hetero_moe.text.conversation import Call, Content, Message, Shown, joined

_NO_RESULT = "[This call's result is not available.]"
_IMAGE_FOLLOWS = "[An image, which follows.]"
_NO_USER = "[The conversation continues.]"

CallPlace = tuple[int, int]  # the index of an assistant's message, and of a call within it


@dataclass(frozen=True)
class Orders:
    """The orders of roles that a template takes, which means that it shows each message's text, and in its place."""

    system: bool = True  # at the top
    late_system: bool = True
    results: bool = True  # after their calls
    image_in_result: bool = True
    result_after_text: bool = True  # where the client has written the call into the assistant's text
    unanswered_call: bool = True
    no_user: bool = True
    any_turns: bool = True  # the user and the assistant need not alternate


def acceptable(messages: Sequence[Message], orders: Orders, wants_reply: bool = True) -> list[Message]:
    """The history with one system message at the top, and each call followed by its result."""
    leading = list(itertools.takewhile(lambda message: message.role == "system", messages))
    system = [_as_one("system", leading)] if leading else []
    turns = list(_in_rounds(messages[len(leading) :], orders, wants_reply))
    if not orders.system:
        system, turns = [], system + turns
    turns = list(_under_known_roles(turns, orders))
    if _lacks_user(turns, orders) or not (system or turns):
        turns.insert(0, Message("user", _NO_USER))
    return system + turns


def _results_by_call(messages: Sequence[Message]) -> dict[CallPlace, int]:
    """The index of each call's result. A call waits until the assistant has replied to a later user's message."""
    results: dict[CallPlace, int] = {}
    by_id: defaultdict[str, deque[CallPlace]] = defaultdict(deque)
    latest: deque[CallPlace] = deque()  # the calls of the latest message that had any
    has_user_spoken = False
    for index, message in enumerate(messages):
        if message.role == "user":
            has_user_spoken = True
        elif message.role == "assistant":
            if has_user_spoken:
                by_id = defaultdict(deque)
                latest = deque()
                has_user_spoken = False
            if message.calls:
                latest = deque((index, number) for number in range(len(message.calls)))
            for call in message.calls:  # some clients use the same ids in every round
                by_id[call.id].clear()
            for number, call in enumerate(message.calls):
                by_id[call.id].append((index, number))
        elif message.role == "tool":
            # Where a result or its call has no id, they pair off in order.
            waiting = by_id[message.call_id] or by_id[""] if message.call_id else latest
            while waiting and waiting[0] in results:
                waiting.popleft()
            if waiting:
                results[waiting.popleft()] = index
    return results


def _in_rounds(messages: Sequence[Message], orders: Orders, wants_reply: bool) -> Iterator[Message]:
    """A round is an assistant's message with its calls, and then their results in the same order, since few templates
    show the ids. What the assistant has said before the last of those results joins its message. What others have said
    there follows the round."""
    results = _results_by_call(messages)
    paired = set(results.values())
    start = 0
    while start < len(messages):
        speakers = list[Message]()
        others = list[Message]()
        answers: list[tuple[Call, int | None]] = []
        index = last = start
        while index <= last:
            message = messages[index]
            if message.role == "assistant":
                speakers.append(message)
                found = [results.get((index, number)) for number in range(len(message.calls))]
                answers += zip(message.calls, found, strict=True)
                last = max([last, *(at for at in found if at is not None)])
            elif message.role != "tool":
                others.append(message)
            elif index not in paired:
                is_kept = index and _is_plain_reply(messages[index - 1]) and not speakers and orders.result_after_text
                others.append(message if is_kept else _quoted(message))
            index += 1
        start = index
        if speakers:
            yield _as_one("assistant", speakers)
        may_wait = orders.unanswered_call if start < len(messages) else not wants_reply
        if not may_wait or any(at is not None for _, at in answers):
            for call, at in answers:
                yield replace(Message("tool", _NO_RESULT) if at is None else messages[at], call_id=call.id)
        yield from others


def _is_plain_reply(message: Message) -> bool:
    return message.role == "assistant" and not message.calls


def _quoted(result: Message) -> Message:
    """A tool's result as a user's message. Making up its call would show the model a wrong one to copy."""
    heading = Content(f"[The result of an earlier call to {result.name or 'a tool'}:]\n")
    return Message("user").saying(joined([heading, result.content], ""))


def _under_known_roles(messages: Sequence[Message], orders: Orders) -> Iterator[Message]:
    """A late system message stays in its place, as a user's if the template would hoist it and so change the prefix."""

    def shown_as(message: Message) -> str:
        return "user" if message.role == "system" and not orders.late_system else message.role

    if not orders.results:
        messages = [_quoted(message) if message.role == "tool" else message for message in messages]
    for role, group in itertools.groupby(messages, shown_as):
        run = list(group)
        if role == "user" and (not orders.any_turns or any(message.role == "system" for message in run)):
            yield _as_one("user", run)
        elif role == "assistant" and not orders.any_turns:
            yield _as_one("assistant", run)
        elif role == "tool" and not orders.image_in_result and any(result.images for result in run):
            yield from (result.with_notes(_IMAGE_FOLLOWS) for result in run)
            yield Message("user", images=tuple(Shown(0, image.source) for result in run for image in result.images))
        else:
            yield from run


def _lacks_user(turns: Sequence[Message], orders: Orders) -> bool:
    """Whether a user's message must be put first. Before a call it is put there even when a later one has come, so
    that an agent's prefix does not change on that day."""
    if turns and turns[0].role == "user":
        return False
    if not orders.any_turns:
        return True
    return not orders.no_user and (all(turn.role != "user" for turn in turns) or bool(turns[0].calls))


def _as_one(role: Literal["system", "user", "assistant"], messages: Sequence[Message]) -> Message:
    contents = [message.content for message in messages if role != "assistant" or message.text]
    reasoning = "\n\n".join(message.reasoning for message in messages if message.reasoning)
    calls = [call for message in messages for call in message.calls]
    return replace(messages[0], role=role, reasoning=reasoning, calls=calls).saying(joined(contents, "\n\n"))
