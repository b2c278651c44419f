"""From one row of logits to a token. NumPy alone: torch's own threads would fight the kernels' pool for the cores."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from hetero_moe.engine.messages import Logprobs, Sampling
from hetero_moe.engine.sampling.grammar import Grammar, GrammarError
from hetero_moe.weights.tensor import Floats

_GREEDY_BELOW = 1e-5  # a temperature that float32 logits cannot tell from 0


def _largest(values: Floats, count: int) -> NDArray[np.intp]:
    """The places of the `count` largest values, in no order."""
    if 0 < count < len(values):
        return np.argpartition(values, -count)[-count:]
    return np.arange(min(count, len(values)))


def logprobs_of(logits: Floats, token: int, alternatives: int) -> Logprobs:
    shifted = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    top = [(int(each), float(shifted[each])) for each in _largest(shifted, alternatives)]
    top.sort(key=lambda entry: -entry[1])
    rank = int(np.count_nonzero(shifted > shifted[token])) + 1
    return Logprobs(float(shifted[token]), rank, top)


class Sampler:
    """One for each request, with a generator of its own, so that a seed gives the same text in any batch."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int] = (), grammar: Grammar | None = None) -> None:
        self._sampling, self._grammar = sampling, grammar
        self._random = np.random.default_rng(None if sampling.seed is None else sampling.seed % (1 << 64))
        self._biased = np.array(list(sampling.logit_bias), np.intp)
        self._biases = np.array(list(sampling.logit_bias.values()), np.float32)
        self._in_prompt = np.unique(np.array(prompt if sampling.repetition_penalty != 1 else (), np.intp))
        self._counts: Counter[int] = Counter()  # of the reply's tokens
        self._reply: list[int] = []
        self._allowed = None if sampling.allowed is None else np.array(sampling.allowed, np.intp)
        # The last tokens of the banned runs, by the tokens that come before them.
        self._banned_after: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for run in sampling.banned:
            self._banned_after[run[:-1]].append(run[-1])
        self._banned_lengths = {len(start) for start in self._banned_after}

    def sample(self, logits: Floats) -> int:
        """Applies, in this order: penalties, bias, grammar, bans, temperature, top_k, top_p and min_p."""
        logits = self._adjusted(logits)
        if self._grammar:
            logits = self._grammar.restrict(logits)
        if self._allowed is not None or self._banned_after:
            logits = self._without_banned(logits)
        token = self._draw(logits)
        if self._grammar:
            self._grammar.accept(token)
        self._counts[token] += 1
        self._reply.append(token)
        return token

    def _adjusted(self, logits: Floats) -> Floats:
        sampling, factor = self._sampling, self._sampling.repetition_penalty
        penalizes = factor != 1 or sampling.presence_penalty or sampling.frequency_penalty
        # min_tokens gives way to a grammar, which may allow nothing but to stop.
        is_short = len(self._reply) < sampling.min_tokens and not self._grammar
        if not (penalizes or is_short or len(self._biased)):
            return logits
        logits = logits.copy()
        if penalizes:
            sampled, counts = np.fromiter(self._counts, np.intp), np.fromiter(self._counts.values(), np.float32)
            seen = np.concatenate([self._in_prompt, sampled])
            logits[seen] = np.where(logits[seen] > 0, logits[seen] / factor, logits[seen] * factor)
            logits[sampled] -= sampling.presence_penalty + sampling.frequency_penalty * counts
        logits[self._biased] += self._biases
        if is_short:
            logits[list(sampling.stop_tokens)] = -np.inf
        return logits

    def _without_banned(self, logits: Floats) -> Floats:
        kept = np.full_like(logits, -np.inf)
        allowed = slice(None) if self._allowed is None else self._allowed
        kept[allowed] = logits[allowed]
        for length in self._banned_lengths:
            ending = tuple(self._reply[-length:]) if length else ()
            kept[self._banned_after.get(ending, [])] = -np.inf
        if kept.max() == -np.inf:
            raise GrammarError("bad_words and allowed_token_ids leave no token that could come next")
        return kept

    def _draw(self, logits: Floats) -> int:
        sampling = self._sampling
        if sampling.temperature < _GREEDY_BELOW or sampling.top_k == 1:
            return int(logits.argmax())
        tokens = np.sort(_largest(logits, sampling.top_k)) if sampling.top_k else np.arange(len(logits))
        candidates = logits[tokens] if sampling.top_k else logits
        weights = np.exp((candidates - logits.max()) / sampling.temperature)
        if sampling.top_p < 1:
            total = float(weights.sum())
            # Tokens below this weigh less than 1 - top_p all together, so only the others need sorting.
            likely = np.flatnonzero(weights >= min(1, (1 - sampling.top_p) * total / len(weights)))
            likely = likely[np.argsort(-weights[likely], kind="stable")]
            kept = likely[: np.searchsorted(weights[likely].cumsum(dtype=np.float64), sampling.top_p * total) + 1]
            tokens, weights = tokens[kept], weights[kept]
        if sampling.min_p:
            weights[weights < sampling.min_p] = 0  # the likeliest token weighs 1
        running = weights.cumsum(dtype=np.float64)
        return int(tokens[np.searchsorted(running, (1 - self._random.random()) * running[-1])])
