"""Holding a reply to a grammar, through llguidance."""

from types import SimpleNamespace

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from tokenizers import Tokenizer

from hetero_moe.engine.messages import Vocabulary
from hetero_moe.weights.tensor import Floats

_LIMITS = LLParserLimits(max_items_in_row=20000, verbose_errors=False)  # the usual allows only 600 optional properties


class GrammarError(Exception):
    """It fails its own request and no other."""


class _Source(SimpleNamespace):
    """What llguidance takes for a tokenizer. It calls this to spell the text that a grammar forces."""

    def __call__(self, text: str) -> list[int]:
        return list(self.backend.encode(text, add_special_tokens=False).ids)


class GrammarCompiler:
    def __init__(self, vocabulary: Vocabulary) -> None:
        endings = sorted(vocabulary.stop_tokens) or [0]  # without any, requests for a grammar are refused
        backend = Tokenizer.from_str(vocabulary.tokenizer_json)
        backend.encode_special_tokens = True  # as plain text
        source = _Source(
            backend=backend,
            tokens=vocabulary.tokens,
            special_token_ids=sorted(vocabulary.hidden | vocabulary.stop_tokens),
            eos_token_id=endings[0],
            bos_token_id=None,
        )
        self._tokenizer = LLTokenizer(TokenizerWrapper(source), eos_token=endings)

    def compile(self, grammar: str) -> "Grammar":
        return Grammar(LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS))


class Grammar:
    """One reply's place in its grammar."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def restrict(self, logits: Floats) -> Floats:
        """A copy in which the tokens that cannot come next are -inf."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        allowed = np.unpackbits(bits, count=len(logits), bitorder="little").view(bool)
        return np.where(allowed, logits, np.float32("-inf"))

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise GrammarError(f"the schema could not be followed: {self._matcher.get_error().splitlines()[0]}")
