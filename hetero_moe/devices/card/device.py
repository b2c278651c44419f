"""The interface's calls that are the same on any card: placement, plain torch ops, and the hand-off to the CPU."""

import logging
from abc import abstractmethod
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from hetero_moe import _kernels
from hetero_moe.checkpoints.checkpoint import Checkpoint
from hetero_moe.devices.card.bank import Bank
from hetero_moe.devices.card.experts import HostExperts
from hetero_moe.devices.card.footprint import card_footprint, held_as_int4
from hetero_moe.devices.card.handoff import Handoff
from hetero_moe.devices.card.linear import Linears, floats_of
from hetero_moe.devices.card.runtime import empty, runtime, upload, zeros
from hetero_moe.devices.card.settings import Settings
from hetero_moe.devices.card.steps import Steps
from hetero_moe.devices.card.streaming import measure_crossover
from hetero_moe.devices.footprint import Footprint
from hetero_moe.devices.interface import Device, Experts, Forward, HostStep, Replay
from hetero_moe.devices.options import DeviceOptions
from hetero_moe.devices.split import on_host
from hetero_moe.experts.host import refuse_biases
from hetero_moe.weights.config import ModelConfig
from hetero_moe.weights.layout import Role
from hetero_moe.weights.tensor import Bytes, Floats
from hetero_moe.weights.weight import BLOCK_TYPES, Weight

log = logging.getLogger(__name__)

_MOST_GRAPHS = 64  # on Ascend, each takes some of the card's 2,000 streams


class CardDevice(Device[Tensor]):
    _steps: Steps
    _linears: Linears

    def __init__(self, context: _kernels.Context, options: DeviceOptions, bank: type[Bank]) -> None:
        """The runtime must have been started."""
        dtype = torch.float16 if options.dtype == "float16" else torch.bfloat16
        self._options, self._settings, self._card = options, Settings(dtype, options.plain_ops), bank.card
        self._handoff = Handoff(context, dtype, options.watchdog_timeout)
        self._cpu, self._host_experts = self._handoff.cpu, HostExperts(self._settings, self._handoff, bank)
        self.experts = self._cpu.experts
        self._config: ModelConfig

    @property
    @abstractmethod
    def _software(self) -> str:
        """The vendor's packages and their versions."""

    def _describe(self, kind: str) -> str:
        dtype = str(self._settings.dtype).removeprefix("torch.")
        return f"{kind}, {runtime().name}, {dtype}, {self._software}; host {self._cpu.describe()}"

    def arithmetic(self) -> list[object]:
        settings, helps = self._settings, [self._host_experts.hot_slots > 0, self._options.streamed_prefill_tokens > 0]
        on_host = sorted(self.hosted), self._cpu.context.isa
        return [runtime().name, self._software, str(settings.dtype), sorted(settings.avoided), *on_host, *helps]

    def detours(self) -> list[str]:
        return list(self._settings.detours)

    @property
    def most_graphs(self) -> int:
        return _MOST_GRAPHS if self._settings.capturable else 0

    def expert_seconds(self) -> tuple[float, float]:
        status = self._handoff.native.status()
        return status.working_seconds, status.waiting_seconds

    def prepare(self, checkpoint: Checkpoint) -> Checkpoint:
        checkpoint = checkpoint.with_own_head()  # it and the embedding may live in different places
        self._config = checkpoint.config
        self.hosted = on_host(self._options, checkpoint)
        on_card = [each for name, each in checkpoint.weights.items() if name not in self.hosted]
        if converted := sum(map(self._is_converted, on_card)):
            log.info("converting %d tensors for the card: projections and experts to W8A8, others to floats", converted)
        return checkpoint

    def _is_converted(self, weight: Weight) -> bool:
        if weight.module.role is Role.EXPERTS:
            return not held_as_int4(weight) and weight.main.type not in ("I8", *self._card.tile_types)
        return weight.main.type in BLOCK_TYPES

    def footprint(self, checkpoint: Checkpoint, step_tokens: int) -> Footprint:
        return card_footprint(self._card, self.hosted, checkpoint, step_tokens, "matmul" not in self._settings.avoided)

    def card_memory(self) -> tuple[int, int]:
        free, total = runtime().api.mem_get_info()
        return free, total

    def load_embedding(self, weight: Weight) -> Callable[[Tensor], Tensor]:
        if weight.module.name in self.hosted:
            return self._handoff.wrap(self._cpu.load_embedding(weight))
        table = upload(floats_of(weight, self._settings.dtype))
        return lambda ids: table.index_select(0, ids)

    def load_linear(self, weight: Weight) -> Callable[[Tensor], Tensor]:
        if weight.module.name in self.hosted:
            return self._handoff.wrap(self._cpu.load_linear(weight))
        return self._linears.load(weight)

    def load_rotary(self, frequencies: Floats, gain: float) -> Callable[[Tensor], Tensor]:
        """Angles are [2, tokens, rotary_dim]: cosines, then sines. They come from a table made on the host, so that
        nothing depends on the card's cosine of a hundred thousand radians."""
        length = min(self._config.context_length, self._card.longest_context)
        angles = np.arange(length, dtype=np.float32)[:, None] * frequencies  # in float32, as the models were trained
        halves = torch.from_numpy(np.stack([np.cos(angles), np.sin(angles)]) * gain).to(self._settings.dtype)
        table = upload(halves.repeat(1, 1, 2))
        return lambda positions: table.index_select(1, positions)

    def load_experts(self, gate: Weight, up: Weight, down: Weight) -> Experts[Tensor]:
        refuse_biases(gate, up, down)
        return (self._host_experts.load if gate.module.name in self.hosted else self._load_experts)(gate, up, down)

    @abstractmethod
    def _load_experts(self, gate: Weight, up: Weight, down: Weight) -> Experts[Tensor]:
        """Onto the card, for good."""

    def keep_hot_experts(self, count: int) -> None:
        self._host_experts.hot_slots = count

    def streaming_crossover(self, usual: int, most: int) -> int | None:
        if not (layers := self.experts.layers):
            return None
        work = layers[len(layers) // 2], self._config.num_experts_per_tok, self._settings.dtype
        return measure_crossover(self._host_experts.streamer, self._cpu.context, *work, usual, most)

    def stream_from(self, tokens: int | None) -> None:
        self._host_experts.streams_from = tokens

    def between_steps(self) -> None:
        self._host_experts.swap_hot(self._config.num_experts_per_tok)

    def read_page(self, page: int) -> Bytes:
        runtime().enter()
        return torch.cat([cache[page].flatten() for cache in self._settings.caches]).cpu().view(torch.uint8).numpy()

    def write_page(self, page: int, data: Bytes) -> None:
        runtime().enter()
        targets = [cache[page].flatten() for cache in self._settings.caches]
        parts = torch.split(upload(data).view(self._settings.dtype), list(map(len, targets)))
        for target, part in zip(targets, parts, strict=True):
            target.copy_(part)

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        return x * gate.sigmoid()

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return a + b

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x * factor

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return x.index_select(0, rows)

    def join(self, left: Tensor, right: Tensor) -> Tensor:
        return torch.cat([left, right], -1)

    def zeros(self, rows_of: Tensor, width: int) -> Tensor:
        return zeros(len(rows_of), width, dtype=self._settings.dtype)

    def all_reduce(self, x: Tensor) -> Tensor:
        self.group.add_up(x)
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        parts = empty(self.group.parallel.tensor * len(x), x.shape[1], dtype=x.dtype)
        self.group.gather(x, parts)
        return parts.view(-1, *x.shape).transpose(0, 1).contiguous().flatten(1)

    def run(self, forward: Forward[Tensor], step: HostStep) -> list[Floats]:
        return self._steps.run(forward, step)

    def capture(self, forward: Forward[Tensor], example: HostStep) -> Replay:
        return self._steps.capture(forward, example)
