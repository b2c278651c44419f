"""What transformers computes, and how near we must come."""

import functools

import numpy as np
import torch
import transformers

from tests.running import CHUNKS, TOKENS, engine_for, logits_of


class HalfCache(transformers.DynamicCache):
    """Rounds to 16 bits as ours does, which leaves the comparison several times sharper."""

    def update(self, keys, values, *arguments, **options):
        return super().update(keys.half().float(), values.half().float(), *arguments, **options)


class NearTies(torch.overrides.TorchFunctionMode):
    """Notes the tokens for which a router's last choice barely beats the next."""

    def __init__(self):
        super().__init__()
        self.positions = []

    def __torch_function__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        if function.__name__ == "topk" and (scores := arguments[0]).ndim == 2:
            k = result[0].shape[1]
            last, runner_up = (
                scores.sort(descending=True).values[:, k - 1 : k + 1].split([1, int(k < scores.shape[1])], 1)
            )
            self.positions += (last - runner_up < 5e-4).nonzero()[:, 0].tolist()
        return result


def _load(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    return lambda tokens: model(torch.tensor([tokens]), cache=HalfCache()).logits[0].numpy()


def reference_logits(folder, tokens):
    return _load(folder)(tokens)


@functools.cache
def clear_reference(folder):
    """Tokens on which no router is near a tie, where rounding alone could choose another expert, and their logits."""
    model, tokens = _load(folder), list(TOKENS)
    while True:
        with NearTies() as ties:
            logits = model(tokens)
        if not ties.positions:
            return tokens, logits
        tokens = [(token + (at in ties.positions)) % 300 for at, token in enumerate(tokens)]


def row_errors(got, want):
    return np.linalg.norm(got - want, axis=-1) / np.linalg.norm(want, axis=-1)


def assert_agrees(path, source=None, **options):
    """An unquantized model against its source in transformers: every token, in prefill and in decode."""
    tokens, want = clear_reference(source or path)
    assert row_errors(logits_of(engine_for(path, **options), tokens, CHUNKS), want).max() < 1e-3


def typical_error(path, source):
    """For quantized models, whose routers choose otherwise now and then."""
    tokens, want = clear_reference(source)
    return np.median(row_errors(logits_of(engine_for(path), tokens), want))
