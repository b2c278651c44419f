"""Each op of a device, and two small models, against the CPU's scalar kernels. Weights are random and made in memory.

Everything goes through the device interface, so a new device is covered with no change here.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from hetero_moe.checkpoints.checkpoint import Checkpoint
from hetero_moe.devices.interface import Device, Forward, HostStep, Step
from hetero_moe.engine.runner import build_step, spans_of
from hetero_moe.engine.scheduler import Chunk, Sequence
from hetero_moe.models import rope
from hetero_moe.models.attention import Attention, LatentAttention
from hetero_moe.models.decoder import Decoder
from hetero_moe.models.loader import Loader
from hetero_moe.models.mlp import routing
from hetero_moe.weights.layout import PROJECTIONS
from hetero_moe.weights.tensor import Floats

# Relative error of a typical row. bfloat16 and int8 activations cost up to 2%; a wrong op gives tens of percent.
TOLERANCE = 0.05
_PAGES, _TOKENS = 4, 140


def _steps() -> Iterator[HostStep]:
    """Two sequences: a prompt in chunks, one beside the other's decode, then decode across a page boundary."""
    rng = np.random.default_rng(0)
    a, b = (Sequence(i, rng.integers(512, size=_TOKENS).tolist(), True, pages=[3 - i, i]) for i in range(2))
    prompts = [[Chunk(a, 0, 100), Chunk(b, 0, 30)], [Chunk(b, 30, 31), Chunk(a, 100, 126)]]
    for chunks in prompts + [[Chunk(a, 126 + at, 127 + at), Chunk(b, 31 + at, 32 + at)] for at in range(5)]:
        yield build_step(list(spans_of(chunks)))


# An op's builder gets one layer's loader and returns what to do with an activation, in a step.
Op = Callable[[Any, Step[Any]], Any]


def _linear(name: str) -> Callable[[Loader[Any]], Op]:
    return lambda load: partial(lambda linear, x, _: linear(x), load.linear(name))


def _norm(load: Loader[Any]) -> Op:
    norm = load.norm("ffn_norm")
    return lambda x, _: norm(x)


def _add_norm(load: Loader[Any]) -> Op:
    norm, other = load.norm("ffn_norm"), load.norm("attn_norm")
    return lambda x, _: load.device.swiglu(*norm.after_adding(x, other(x)))


def _angles(load: Loader[Any]) -> Callable[[Any], Any]:
    return load.device.load_rotary(rope.frequencies(load.config), 1)


def _rotary(load: Loader[Any]) -> Op:
    angles = _angles(load)
    return lambda x, step: load.device.rotary(x, angles(step.positions), 128)


def _attention(load: Loader[Any]) -> Op:
    angles, attend = _angles(load), (LatentAttention if load.config.kv_lora_rank else Attention)(load, _PAGES)
    return lambda x, step: attend(x, angles(step.positions), step)


def _router(load: Loader[Any]) -> Callable[[Any], tuple[Any, Any]]:
    linear, route = load.linear("ffn_gate_inp"), load.device.load_routing(routing(load.config), load.get("exp_probs_b"))
    return lambda x: route(linear(x))


def _routing(load: Loader[Any]) -> Op:
    route = _router(load)
    return lambda x, _: route(x)[1]


def _experts(load: Loader[Any], calls: int = 1) -> Op:
    route, experts = _router(load), load.device.load_experts(*(load[f"ffn_{x}_exps"] for x in PROJECTIONS))

    def run(x: Any, _: Step[Any]) -> Any:
        routed = route(x)
        return [experts.submit(x, *routed)() for _ in range(calls)][-1]

    return run


@dataclass(frozen=True)
class Check:
    name: str
    npu_ops: str  # what it adds to the checks before it
    model: str
    op: Callable[[Loader[Any]], Op] | None = None  # None: the whole model
    captured: bool = False
    sorted: bool = False  # a device may give each row's values in any order
    layer: int = 1
    hot: int = 0
    streams_from: int | None = None


CHECKS = (
    Check("embedding", "index_select, copies", "Qwen", lambda _: lambda x, _: x),
    Check("float linear", "linear", "Qwen", _linear("ffn_gate_inp")),
    Check("static W8A8", "npu_quantize, npu_quant_matmul", "Qwen", _linear("attn_v"), layer=0),
    Check("dynamic W8A8", "npu_dynamic_quant", "DeepSeek", _linear("ffn_up_shexp")),
    Check("norm", "npu_rms_norm", "Qwen", _norm),
    Check("swiglu", "npu_swiglu", "Qwen", lambda load: lambda x, _: load.device.swiglu(x, load.device.scale(x, -2))),
    Check("add and norm", "npu_add_rms_norm", "Qwen", _add_norm),
    Check("rotary", "npu_rotary_mul", "Qwen", _rotary),
    Check("softmax routing", "npu_moe_gating_top_k_softmax", "Qwen", _routing, sorted=True),
    Check("grouped routing", "npu_moe_gating_top_k", "DeepSeek", _routing, sorted=True),
    Check("GQA attention", "npu_scatter_nd_update_, npu_fused_infer_attention_score", "Qwen", _attention),
    Check("MLA attention", "npu_interleave_rope, npu_kv_rmsnorm_rope_cache", "DeepSeek", _attention),
    Check("experts on the CPU", "aclrtLaunchCallback", "DeepSeek", _experts),
    Check(
        "experts on the device", "npu_moe_init_routing_v2, npu_grouped_matmul, ..._unpermute", "Qwen", _experts, layer=0
    ),
    Check("hot experts", "", "Qwen", _experts, hot=5),
    Check("streamed experts", "index_add_", "Qwen", _experts, streams_from=2),
    Check("Qwen model, eager", "", "Qwen"),
    Check("DeepSeek model, eager", "", "DeepSeek"),
    Check("Qwen model, captured", "NPUGraph, task update", "Qwen", captured=True),
    Check("DeepSeek model, captured", "", "DeepSeek", captured=True),
)


def _forward(device: Device[Any], checkpoint: Checkpoint, check: Check) -> Forward[Any]:
    checkpoint = device.prepare(checkpoint)
    device.keep_hot_experts(check.hot)
    device.stream_from(check.streams_from)
    if check.op is None:
        return Decoder(device, checkpoint, _PAGES)
    embed, op = (
        device.load_embedding(checkpoint.weights["token_embd"]),
        check.op(Loader(device, checkpoint, check.layer)),
    )
    return lambda step: [op(embed(step.tokens), step)]


def _results(device: Device[Any], checkpoint: Checkpoint, check: Check) -> list[Floats]:
    """Prefill's rows, and decode's."""
    forward, steps = _forward(device, checkpoint, check), list(_steps())
    decode = (
        device.capture(forward, steps[2]) if check.captured and device.most_graphs else partial(device.run, forward)
    )
    results = [(device.run(forward, step) if at < 2 else decode(step))[0].copy() for at, step in enumerate(steps)]
    return [np.concatenate([np.sort(x) if check.sorted else x for x in part]) for part in (results[:2], results[2:])]


def error_of(device: Device[Any], reference: Device[Any], checkpoint: Checkpoint, check: Check) -> float:
    """Medians, since rounding sends the odd token to another expert. Decode has its own, or prefill would drown it."""
    pairs = zip(_results(device, checkpoint, check), _results(reference, checkpoint, check), strict=True)
    return float(np.max([np.median(np.linalg.norm(a - b, axis=1) / np.linalg.norm(b, axis=1)) for a, b in pairs]))


def handoff_seconds(device: Device[Any], checkpoint: Checkpoint) -> float:
    """What one expert call costs beyond the experts' own work: from graphs with few and with many calls."""
    step, times = list(_steps())[-1], []
    for calls in (1, 33):
        replay = device.capture(_forward(device, checkpoint, Check("", "", "", partial(_experts, calls=calls))), step)
        clocks = []
        for _ in range(10):
            replay(step)
            clocks.append(time.perf_counter() - device.expert_seconds()[0])
        times.append(np.median(np.diff(clocks)))
    return max(0, float(times[1] - times[0]) / 32)
