"""`hetero-moe chat`"""

import sys
import time
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from functools import partial
from typing import Annotated

from rich.console import Console
from typer import Option

from hetero_moe.cli import common
from hetero_moe.cli.remote import Delta, Remote
from hetero_moe.convert.servable import servable
from hetero_moe.devices.options import device_options
from hetero_moe.engine.messages import EngineConfig
from hetero_moe.errors import InputError, printable
from hetero_moe.text.conversation import Json

Ask = Callable[[Json], Generator[Delta]]


def _from_model(config: EngineConfig) -> Ask:
    from hetero_moe.api.openai.requests import Chat
    from hetero_moe.serving.jobs import Policy  # these take seconds to import
    from hetero_moe.serving.local import Local

    local = Local(config, Policy())

    def ask(request: Json) -> Generator[Delta]:
        body = Chat.model_validate(request)
        with closing(local.run(local.frontend.chat(body.conversation(), body))) as pieces:
            for piece in pieces:
                yield Delta(piece.added("reasoning"), piece.added("text"), len(piece.reply.tokens))

    return ask


def _show_reply(console: Console, deltas: Generator[Delta]) -> str:
    """Returns the answer, or as much of it as came before Ctrl-C."""
    write = partial(console.out, end="", highlight=False)
    answer, is_thinking, tokens, ending = "", False, 0, ""
    start = first = last = time.perf_counter()
    try:
        with closing(deltas):
            for delta in deltas:
                last = time.perf_counter()
                first, tokens = first if tokens else last, delta.tokens
                if delta.reasoning:
                    write(("" if is_thinking else "[thinking]\n") + printable(delta.reasoning, "\n\t"), style="dim")
                    is_thinking = True
                if delta.text:
                    if is_thinking and not answer:
                        write("\n[answer]\n", style="dim")
                    answer += delta.text
                    write(printable(delta.text, "\n\t"))
    except KeyboardInterrupt:
        ending = "; stopped"
    rate = f", {(tokens - 1) / (last - first):.1f} a second" if tokens > 1 and last > first else ""
    wait = f"; the first after {first - start:.2f} s" if tokens else ""
    write(f"\n[{tokens} tokens{rate}{wait}{ending}]\n", style="dim")
    return answer


def _converse(ask: Ask, system: str | None, options: Json) -> None:
    console, is_terminal = Console(soft_wrap=True), sys.stdin.isatty()
    opening = [{"role": "system", "content": system}] if system else []
    messages = list(opening)
    if is_terminal:
        with suppress(ImportError):
            import readline  # noqa: F401  it gives `input` its editing keys and history
        console.out("Ctrl-C stops a reply, /clear starts afresh, and Ctrl-D leaves.", style="dim", highlight=False)
    while True:
        try:
            line = input("> " if is_terminal else "").encode(errors="replace").decode("utf-8-sig").strip()
        except (EOFError, KeyboardInterrupt):
            return print(end="\n" if is_terminal else "")
        if line == "/clear":
            messages = list(opening)
        elif line:
            asked = [*messages, {"role": "user", "content": line}]
            try:
                if answer := _show_reply(console, ask({"messages": asked, **options})):
                    messages = [*asked, {"role": "assistant", "content": answer}]
            except InputError as error:
                if not is_terminal:
                    raise
                print(f"error: {printable(str(error))}", file=sys.stderr)  # and the conversation is kept


def chat(
    model_argument: common.ModelArgument = None,
    model: common.Model = None,
    url: common.Url = None,
    api_key: common.ApiKey = None,
    system: Annotated[str | None, Option(help="A system prompt.")] = None,
    think: Annotated[bool | None, Option(help="The model's thinking switch. Default: as its template likes.")] = None,
    temperature: Annotated[float | None, Option(min=0, max=100, help="Default: the model's.")] = None,
    max_tokens: Annotated[int | None, Option(min=1, help="The longest reply.")] = None,
    quantization: common.Quantization = "auto",
    device: common.Device = "auto",
    rules: common.RuleFile = None,
    threads: common.Threads = None,
) -> None:
    """Chat in the terminal: with a model, or else with a running server."""
    if not (model_argument or model):
        ask: Ask = Remote(url, api_key).chat
    elif url:
        raise InputError("name a model or a --url, not both")
    else:
        options = device_options(device, rules=rules, threads=threads)
        served = servable(common.one_model(model_argument, model), quantization, threads)
        ask = _from_model(EngineConfig(served, options, max_num_seqs=1))
    _converse(ask, system, {"enable_thinking": think, "temperature": temperature, "max_tokens": max_tokens})
