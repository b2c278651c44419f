"""One call's arguments on their way to the client, whatever format they were written in."""

from typing import Any

from hetero_moe.text.conversation import Tool
from hetero_moe.text.parsing.values import strict_value, value_of
from hetero_moe.text.schemas import dumps, shapes

# A model sometimes puts all of a call's arguments inside one parameter, which it names as the APIs name that object.
_WRAPPERS = ("arguments", "input", "parameters", "args")


class Arguments:
    """They stream, unless their first key may be a wrapper that the tool does not have."""

    def __init__(self, tool: Tool | None) -> None:
        """`tool` is None where nothing may be unwrapped."""
        self._declared = {key for properties, _ in shapes(tool.parameters) for key in properties} if tool else set()
        self._wrapper_openings = [f'{{"{key}"' for key in _WRAPPERS if tool and key not in self._declared]
        self._pieces: list[str] = []
        self._opening = ""  # how they begin, without white space, until that has settled whether they are held
        self._is_held = True

    def push(self, text: str) -> str:
        """Returns what the client can be sent now."""
        self._pieces.append(text)
        if not self._is_held:
            return text
        if not self._opening.startswith(tuple(self._wrapper_openings)):
            self._opening += "".join(text.split())
            self._is_held = not self._opening or any(
                each.startswith(self._opening[: len(each)]) for each in self._wrapper_openings
            )
        return "" if self._is_held else "".join(self._pieces)

    def break_off(self) -> str:
        """Returns the rest of arguments that will never be whole."""
        return "".join(self._pieces) if self._is_held else ""

    def finish(self) -> tuple[str, bool]:
        """Returns their rest, and whether they are a JSON object, which is all that a client can run."""
        text = "".join(self._pieces)
        try:
            given = strict_value(text.strip() or "{}")
        except ValueError:
            given = None
        if not isinstance(given, dict):
            return self.break_off(), False
        return dumps(self._unwrapped(given)) if self._is_held else "", True

    def _unwrapped(self, given: dict[str, Any]) -> dict[str, Any]:
        if len(given) != 1:
            return given
        (inner,) = given.values()
        try:
            inner = value_of(inner) if isinstance(inner, str) else inner
        except ValueError:
            return given
        return inner if isinstance(inner, dict) and (not inner or inner.keys() & self._declared) else given
