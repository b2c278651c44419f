"""From tokens' bytes to text that is safe to send: whole characters, and nothing of a stop string."""

import codecs
from collections.abc import Sequence


class TextStream:
    def __init__(self, stops: Sequence[str] = (), lead: bytes = b"") -> None:
        """As much of `lead` as the text starts with is dropped."""
        self._lead = lead
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._stops = [stop for stop in stops if stop]
        self._held = ""  # it could be the start of a stop string
        self.length = 0  # of all the text decoded, held or not
        self.stopped = False

    def push(self, data: bytes, final: bool = False) -> str:
        while self._lead and data:
            self._lead, data = (self._lead[1:], data[1:]) if data[0] == self._lead[0] else (b"", data)
        fresh = self._decoder.decode(data, final)
        self.length += len(fresh)
        text = self._held + fresh
        # The first to be complete wins, so that the result does not depend on how the text was cut into tokens.
        if ends := [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(ends)[1]]
        safe = len(text) if final else min((_overlap_start(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]


def _overlap_start(text: str, stop: str) -> int:
    """Where the longest ending of `text` that begins `stop` starts."""
    at = text.find(stop[0], max(0, len(text) - len(stop)))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
