"""Prefill and decode rates of a loaded engine, beside what this machine's memory and int8 units allow."""

import random
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass

from hetero_moe import _kernels
from hetero_moe.engine.engine import Engine
from hetero_moe.engine.messages import Failure, Request, Sampling
from hetero_moe.errors import InputError
from hetero_moe.weights.checkpoint import Checkpoint
from hetero_moe.weights.layout import Role

DECODE_PROMPT_TOKENS = 16
_BANDWIDTH_BUFFER_BYTES = 2 << 30  # several times the largest L3


@dataclass(frozen=True)
class Ceilings:
    read_bytes_per_s: float
    int8_macs_per_s: float


@dataclass(frozen=True)
class Result:
    case: str
    tokens_per_s: float
    ceiling_tokens_per_s: float
    bound_by: str


def measure_ceilings(context: _kernels.Context) -> Ceilings:
    return Ceilings(context.read_bandwidth(_BANDWIDTH_BUFFER_BYTES), context.int8_rate())


def step_work(checkpoint: Checkpoint, tokens: int, logit_rows: int, context: float) -> tuple[float, float]:
    """The weights' bytes read and the int8 multiply-adds of one step, if tokens choose their experts independently
    and each attends to `context` positions. Attention is in float32, of which a vector holds a quarter as many."""
    config, head = checkpoint.config, checkpoint.head.main
    chosen = config.num_experts_per_tok / max(config.num_experts, 1)
    read, macs = float(head.nbytes), float(logit_rows * head.rows * head.cols)
    head_width = 2 * config.kv_lora_rank + config.qk_rope_head_dim or 2 * config.head_dim
    macs += 4 * tokens * context * config.num_hidden_layers * config.num_attention_heads * head_width
    for weight in checkpoint.weights.values():
        module = weight.module
        if module.role in (Role.LINEAR, Role.EXACT_LINEAR, Role.EXPERTS):
            # The last layer's MLP runs only on rows whose logits are wanted.
            rows = logit_rows if module.name.startswith(f"blk.{config.num_hidden_layers - 1}.ffn") else tokens
            uses = config.num_hidden_layers if module.layer is None else 1  # a rotation serves every layer
            share = chosen if module.role is Role.EXPERTS else 1
            read += uses * weight.nbytes * (1 - (1 - share) ** rows)
            macs += uses * weight.main.rows * weight.main.cols * share * rows
    return read, macs


def _timed_steps(engine: Engine, rng: random.Random, requests: int, prompt: int, output: int) -> list[float]:
    """The time of the whole prefill, then that of each decode step."""
    for id in range(requests):
        tokens = [rng.randrange(engine.limits.vocab_size) for _ in range(prompt)]
        engine.add(Request(id, tokens, Sampling(max_tokens=output, temperature=0)))
    times, start = [], time.perf_counter()
    while not engine.is_idle:
        if results := engine.step():
            times.append(time.perf_counter() - start)
            start = time.perf_counter()
        for result in results:
            if isinstance(result, Failure):
                raise InputError(f"{engine.checkpoint.path}: {result.message}")
    return times


def run_cases(
    engine: Engine, ceilings: Ceilings, prompts: list[int], output: int, batches: list[int], rounds: int
) -> Iterator[Result]:
    rng = random.Random(0)

    def result(case: str, rates: list[float], tokens: int, logit_rows: int, context: float) -> Result:
        read, macs = step_work(engine.checkpoint, tokens, logit_rows, context)
        seconds, bound = max((read / ceilings.read_bytes_per_s, "memory"), (macs / ceilings.int8_macs_per_s, "int8"))
        return Result(case, statistics.median(rates), tokens / seconds, bound)

    _timed_steps(engine, rng, 1, min(prompts), 1)  # touches the buffers
    for prompt in prompts:
        rates = [prompt / _timed_steps(engine, rng, 1, prompt, 1)[0] for _ in range(rounds)]
        yield result(f"prefill-{prompt}", rates, prompt, 1, prompt / 2)
    for size in batches:
        runs = [_timed_steps(engine, rng, size, DECODE_PROMPT_TOKENS, output + 1)[1:] for _ in range(rounds)]
        rates = [size / statistics.mean(run) for run in runs]
        yield result(f"decode-{size}", rates, size, size, DECODE_PROMPT_TOKENS + output / 2)
