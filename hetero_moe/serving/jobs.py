"""The request that every protocol maps onto, and how prompts and conversations become such."""

import logging
import os
import random
import threading
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from hetero_moe.cancellation import stop_if_cancelled
from hetero_moe.convert.estimate import bare_config
from hetero_moe.engine.messages import Limits, PromptImage, Sampling, ThinkingBudget, Vocabulary
from hetero_moe.errors import InputError, TooLongError, read_text
from hetero_moe.hubs.model import tokenizer_source
from hetero_moe.hubs.servable import Servable
from hetero_moe.options import HubOptions, TextOptions
from hetero_moe.serving.fill_in import FillIn, Gap, LineLimits
from hetero_moe.serving.settings import Settings, server_defaults
from hetero_moe.text.conversation import Constraint, Conversation, ImageUrl
from hetero_moe.text.dialects import MARKERS, Parsers
from hetero_moe.text.grammar import grammar_for
from hetero_moe.text.parsing.parser import Syntax
from hetero_moe.text.prompts.efforts import switch_in
from hetero_moe.text.prompts.prompt import Prompt, build_prompt
from hetero_moe.text.tokenizers.made_up import made_up_tokenizer
from hetero_moe.text.tokenizers.tokenizer import load_tokenizer
from hetero_moe.weights.files import TOKENIZERS

if TYPE_CHECKING:
    from hetero_moe.serving.image_tokens import ReadImage

log = logging.getLogger(__name__)

_MOST_CHARACTERS_A_TOKEN = 32  # on average; prose and code have 3 to 5
_PIECE_CHARACTERS = 1 << 16
_TOKENS_A_CUT = 16  # more than cutting a text in the wrong place can add
_HUGE_CHARACTERS = 1 << 20


@dataclass(frozen=True)
class Job:
    """One reply to make."""

    prompt: list[int]
    sampling: Sampling
    stops: Sequence[str] = ()
    line_limits: LineLimits | None = None
    syntax: Syntax = field(default_factory=Syntax)
    images: Sequence[PromptImage] = ()
    echo: bool = False
    shows_controls: bool = False
    shows_stop: bool = False
    shows_reasoning: bool = True
    lead: bytes = b""  # the tokenizer's own opening of the text (the echo, if there is one), which is not shown


def _beside_config(path: Path) -> Path:
    return path.parent if path.name == "config.json" or (path.is_file() and bare_config(path)) else path


def _read_template(path: Path) -> str:
    if not path.exists():  # llama.cpp's flag also takes a name such as chatml, or the template itself
        raise InputError(
            f"--chat-template {path}: no such file. It takes a Jinja file; without it, the model's is used"
        )
    return read_text(path)


def _shown(name: str, value: object) -> str:
    return f"{name} {value:g}" if isinstance(value, float) else f"{name} {str(value)[:80]}"


class TextSetup:
    """A model's tokenizer, template and sampling defaults. They can be loaded while the engine loads the weights."""

    def __init__(self, served: Servable, options: TextOptions, download_dir: Path | None = None) -> None:
        self.options = options
        template = _read_template(options.chat_template) if options.chat_template else None
        parsers = Parsers(options.tool_call_parser, options.reasoning_parser)
        model = source = _beside_config(served.path)
        if options.tokenizer:
            hub = HubOptions(download_dir=download_dir)  # --revision is the model's, and means nothing here
            source = _beside_config(tokenizer_source(os.fspath(options.tokenizer), hub))
        has_none = source.is_dir() and not any((source / name).is_file() for name in TOKENIZERS)
        if served.rehearsal and has_none and not options.tokenizer:
            log.info("the config comes without a tokenizer, so a made-up one reads each byte of a prompt as a token")
            self.tokenizer = made_up_tokenizer(served.open().spec.vocab_size, template)
        else:
            self.tokenizer = load_tokenizer(source, template, parsers)
        if template is not None or parsers != Parsers():
            _ = self.tokenizer.template  # a fault in the operator's own choices is for now, not for the first request
        self.defaults = server_defaults(options, model)
        if stated := self.defaults.stated():
            log.info("sampling defaults: %s", ", ".join(_shown(*each) for each in stated.items()))


class Frontend:
    """Refuses a bad request before any reply has begun. Its methods may take a second, and may run in threads."""

    def __init__(self, text: TextSetup, limits: Limits) -> None:
        self.tokenizer, self.limits = text.tokenizer, limits
        self._options, self._defaults = text.options, text.defaults
        self._huge_text = threading.Lock()
        self._fill_in = FillIn(text.tokenizer)
        self._images = None
        if limits.vision:
            from hetero_moe.serving.image_tokens import ImageReader  # which imports torch

            self._images = ImageReader(limits.vision, text.tokenizer, text.options.allowed_media_domains)
        self._seeds = None if text.options.seed is None else random.Random(text.options.seed)
        if text.defaults.stated():  # a default that no request could use is for the operator to hear of, and now
            self._choices([0], text.defaults, None, None)

    def vocabulary(self) -> Vocabulary:
        tokenizer = self.tokenizer
        ids = range(min(self.tokenizer.size, self.limits.vocab_size))
        tokens = [tokenizer.bytes_of(id) for id in ids]
        hidden = frozenset(id for id in ids if tokenizer.is_control(id) and tokens[id].decode() not in MARKERS)
        return Vocabulary(tokens, hidden, tokenizer.stop_tokens, tokenizer.as_json())

    def encode(self, text: str, with_lead: bool = True, must_fit: bool = False) -> list[int]:
        self._check_size(len(text))
        if must_fit:
            self._check_tokens(text)
        with self._huge_text if len(text) > _HUGE_CHARACTERS else nullcontext():  # one at a time, to bound the memory
            stop_if_cancelled()
            return self.tokenizer.encode(text, with_lead)

    def encode_chat(
        self, conversation: Conversation, must_fit: bool = False, salt: str = ""
    ) -> tuple[list[int], Prompt, list[PromptImage]]:
        self._check_size(conversation.characters)
        tokenizer = self.tokenizer
        reader = self._images
        conversation = self._with_defaults(conversation)
        images: Mapping[ImageUrl, ReadImage] = {}
        if reader:
            most = self.limits.max_model_len * (1 if must_fit else 4)  # a client may ask how far it is over
            conversation, images = reader.read(conversation, salt, most)
        prompt = build_prompt(
            tokenizer.template, tokenizer.escape, conversation, self._options.force_think, bool(reader)
        )
        tokens = self.encode(prompt.text, with_lead=False, must_fit=must_fit)
        if not (reader and prompt.images):
            return tokens, prompt, []
        tokens, placed = reader.splice(tokens, [images[source] for source in prompt.images])
        return tokens, prompt, placed

    def chat(self, conversation: Conversation, settings: Settings, logprobs: int | None = None) -> list[Job]:
        settings = self._complete(settings)
        tokens, prompt, images = self.encode_chat(conversation, must_fit=True, salt=settings.cache_salt)
        # A whole image's rows of logits would be more than a step has memory for.
        if settings.prompt_logprobs is not None and any(image.place.is_bidirectional for image in images):
            raise InputError("prompt_logprobs cannot be given for this model's images")
        space = b" " if self.tokenizer.lead.endswith(b" ") and not conversation.continues else b""
        jobs = self._choices(tokens, settings, logprobs, prompt.grammar)
        if budget := self._thinking_budget(prompt.syntax, settings):
            jobs = [replace(job, sampling=replace(job.sampling, thinking=budget)) for job in jobs]
        return [replace(job, syntax=prompt.syntax, lead=space, images=images) for job in jobs]

    def _complete(self, settings: Settings) -> Settings:
        if settings.seed is None and self._seeds:
            settings = settings.model_copy(update={"seed": self._seeds.getrandbits(63)})
        return settings.with_defaults(self._defaults)

    def _with_defaults(self, conversation: Conversation) -> Conversation:
        """A request's switch beats the server's, however either is spelled."""
        defaults = self._options.default_chat_template_kwargs
        flag = {"on": True, "off": False}.get(self._options.thinking)
        switches = [switch_in(conversation.variables, conversation.thinking), flag, switch_in(defaults)]
        thinking = next((switch for switch in switches if switch is not None), None)
        variables = {name: value for name, value in defaults.items() if name not in ("enable_thinking", "thinking")}
        return replace(conversation, thinking=thinking, variables=variables | dict(conversation.variables))

    def _thinking_budget(self, syntax: Syntax, settings: Settings) -> ThinkingBudget | None:
        tokens = settings.thinking_budget
        if tokens is None or tokens < 0 or not syntax.thinking or syntax.reasoning == "over":
            return None
        calls = syntax.call_openers if syntax.calls and syntax.calls.ends_reasoning else ()
        return ThinkingBudget(
            tokens,
            is_open=syntax.reasoning == "open",
            opening=syntax.thinking.open.encode(),
            endings=tuple(each.encode() for each in (syntax.thinking.close, *calls)),
            closing=tuple(self.tokenizer.encode(syntax.thinking.close, with_lead=False)),
        )

    def completion(
        self,
        prompt: str | list[int],
        settings: Settings,
        logprobs: int | None,
        constraint: Constraint | None,
        echo: bool = False,
        with_lead: bool = True,
    ) -> list[Job]:
        settings = self._complete(settings)
        tokens = self.encode(prompt, with_lead, must_fit=True) if isinstance(prompt, str) else prompt
        lead = self.tokenizer.lead if echo and with_lead and isinstance(prompt, str) else b""
        grammar = grammar_for(Syntax(), constraint, (), must_call=False) if constraint else None
        return [replace(job, echo=echo, lead=lead) for job in self._choices(tokens, settings, logprobs, grammar)]

    def fill_in(self, gap: Gap, settings: Settings, logprobs: int | None, constraint: Constraint | None) -> list[Job]:
        self._check_size(gap.characters)
        jobs = self.completion(self._fill_in.prompt(gap), settings, logprobs, constraint)
        stop_tokens = jobs[0].sampling.stop_tokens.union(() if settings.ignore_eos else self._fill_in.stop_tokens)
        return [replace(job, sampling=replace(job.sampling, stop_tokens=stop_tokens)) for job in jobs]

    def _choices(self, prompt: list[int], settings: Settings, logprobs: int | None, grammar: str | None) -> list[Job]:
        endings = self.tokenizer.stop_tokens
        stated = settings.model_dump(include={"temperature", "top_p", "min_p", "repetition_penalty"}, exclude_none=True)
        if grammar and not endings:
            raise InputError("this model has no end token, so it cannot be held to a schema")
        caps = [cap for cap in (settings.max_tokens, self._options.max_new_tokens) if cap is not None]
        sampling = Sampling(
            **stated,
            top_k=max(settings.top_k or 0, 0),
            max_tokens=min(caps, default=None),
            min_tokens=settings.min_tokens,
            presence_penalty=settings.presence_penalty,
            frequency_penalty=settings.frequency_penalty,
            logit_bias=settings.logit_bias,
            stop_tokens=frozenset(settings.stop_token_ids).union(
                () if settings.ignore_eos and not grammar else endings
            ),
            logprobs=logprobs,
            prompt_logprobs=settings.prompt_logprobs,
            grammar=grammar,
            banned=self._spellings(settings.bad_words),
            allowed=None if settings.allowed_token_ids is None else tuple(settings.allowed_token_ids),
            turn_tokens=self.tokenizer.turn_tokens,
            cache_salt=settings.cache_salt,
        )
        self.limits.check(prompt, sampling)
        seed = settings.seed
        samplings = (replace(sampling, seed=None if seed is None else seed + each) for each in range(settings.n))
        job = Job(
            prompt,
            sampling,
            settings.stop,
            shows_controls=not settings.skip_special_tokens,
            shows_stop=settings.include_stop_str_in_output,
            shows_reasoning=settings.include_reasoning,
        )
        return [replace(job, sampling=each) for each in samplings]

    def _spellings(self, words: Sequence[str]) -> tuple[tuple[int, ...], ...]:
        """Each word's tokens, at the start of a line and after a space."""
        texts = (space + word.lstrip() for word in words for space in ("", " "))
        runs = (tuple(self.tokenizer.encode(text, with_lead=False)) for text in texts)
        return tuple(run for run in runs if run)

    def _check_tokens(self, text: str) -> None:
        """Counts a text that is probably too long piece by piece, so as to stop soon after the context is full."""
        most, count = self.limits.max_model_len, 0
        if len(text) < max(4 * most, 2 * _PIECE_CHARACTERS):
            return
        for start in range(0, len(text), _PIECE_CHARACTERS):
            stop_if_cancelled()
            count += len(self.tokenizer.encode(text[start : start + _PIECE_CHARACTERS], False)) - _TOKENS_A_CUT
            if count > most:
                raise TooLongError(f"the prompt is too long: over {count} tokens, in a context of {most} tokens")

    def _check_size(self, characters: int) -> None:
        """Spares the tokenizer a text that is far too long: it takes a hundred bytes for each character."""
        if characters > self.limits.max_model_len * _MOST_CHARACTERS_A_TOKEN:
            raise TooLongError(
                f"the prompt is too long: {characters} characters are far more than "
                f"the context of {self.limits.max_model_len} tokens"
            )
