"""The three layouts of log-probabilities: OpenAI's for completions and for chat, and vLLM's.

What is laid out for each token comes as an iterator, so that a long reply's need not all be in memory.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hetero_moe.engine.messages import Logprobs
from hetero_moe.serving.replies import ScoredToken
from hetero_moe.text.conversation import Json
from hetero_moe.text.tokenizers.tokenizer import Tokenizer


@dataclass(frozen=True)
class Logprob:
    logprob: float
    rank: int
    decoded_token: str


def token_text(tokenizer: Tokenizer, token: int) -> str:
    data = tokenizer.bytes_of(token)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def by_id(tokenizer: Tokenizer, token: int, scores: Logprobs) -> dict[int, Logprob]:
    """The chosen token comes first."""
    others = [(id, value, rank) for rank, (id, value) in enumerate(scores.top, 1) if id != token]
    entries = [(token, scores.chosen, scores.rank), *others]
    return {id: Logprob(value, rank, token_text(tokenizer, id)) for id, value, rank in entries}


def for_prompt(tokenizer: Tokenizer, prompt: list[int], scores: list[Logprobs]) -> Iterator[dict[int, Logprob] | None]:
    yield None
    yield from (by_id(tokenizer, *each) for each in zip(prompt[1:], scores, strict=True))


def for_completion(tokenizer: Tokenizer, tokens: list[ScoredToken]) -> Json:
    def top(token: ScoredToken) -> dict[str, float] | None:
        entries = by_id(tokenizer, token.id, token.logprobs).values() if token.logprobs else None
        return None if entries is None else {each.decoded_token: each.logprob for each in entries}

    return {
        "tokens": (token_text(tokenizer, token.id) for token in tokens),
        "token_logprobs": (token.logprobs and token.logprobs.chosen for token in tokens),
        "top_logprobs": map(top, tokens),
        "text_offset": (token.offset for token in tokens),
    }


def for_chat(tokenizer: Tokenizer, tokens: Sequence[ScoredToken]) -> Json:
    def entry(id: int, logprob: float) -> Json:
        return {"token": token_text(tokenizer, id), "logprob": logprob, "bytes": list(tokenizer.bytes_of(id))}

    return {
        "content": (
            {**entry(token.id, scores.chosen), "top_logprobs": [entry(*each) for each in scores.top]}
            for token in tokens
            if (scores := token.logprobs)
        )
    }
