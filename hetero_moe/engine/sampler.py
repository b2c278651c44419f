"""From one row of logits to a token. NumPy alone: torch's own threads would fight the kernels' pool for the cores."""

import numpy as np
from numpy.typing import NDArray

from hetero_moe.engine.messages import Logprobs, Sampling
from hetero_moe.weights.tensor import Floats

_GREEDY_BELOW = 1e-5  # a temperature that float32 logits cannot tell from 0


def _largest(values: Floats, count: int) -> NDArray[np.intp]:
    """The places of the `count` largest values, in no order."""
    return np.argpartition(values, -count)[-count:] if 0 < count < len(values) else np.arange(min(count, len(values)))


def logprobs_of(logits: Floats, token: int, alternatives: int) -> Logprobs:
    shifted = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    top = sorted(((int(each), float(shifted[each])) for each in _largest(shifted, alternatives)), key=lambda x: -x[1])
    return Logprobs(float(shifted[token]), top)


class Sampler:
    """One for each request, with a generator of its own, so that a seed gives the same text in any batch."""

    def __init__(self, sampling: Sampling) -> None:
        self._sampling = sampling
        self._random = np.random.default_rng(None if sampling.seed is None else sampling.seed % (1 << 64))
        self._biased = np.array(list(sampling.logit_bias), np.intp)
        self._biases = np.array(list(sampling.logit_bias.values()), np.float32)

    def sample(self, logits: Floats) -> int:
        """Applies the bias, then temperature, top_k and top_p, in that order."""
        sampling = self._sampling
        if len(self._biased):
            logits = logits.copy()
            logits[self._biased] += self._biases
        if sampling.temperature < _GREEDY_BELOW or sampling.top_k == 1:
            return int(logits.argmax())
        tokens = np.sort(_largest(logits, sampling.top_k)) if sampling.top_k else np.arange(len(logits))
        weights = np.exp(((logits[tokens] if sampling.top_k else logits) - logits.max()) / sampling.temperature)
        if sampling.top_p < 1:
            total = float(weights.sum())
            # Tokens below this weigh less than 1 - top_p all together, so only the others need sorting.
            likely = np.flatnonzero(weights >= min(1, (1 - sampling.top_p) * total / len(weights)))
            likely = likely[np.argsort(-weights[likely], kind="stable")]
            kept = likely[: np.searchsorted(weights[likely].cumsum(dtype=np.float64), sampling.top_p * total) + 1]
            tokens, weights = tokens[kept], weights[kept]
        running = weights.cumsum(dtype=np.float64)
        return int(tokens[np.searchsorted(running, (1 - self._random.random()) * running[-1])])
