"""Capturing a step as an NPUGraph.

The attention op takes sequence lengths as host lists, which capture freezes. So a graph waits before each such call
until `_Graph.update` has issued it again with the step's lengths. torch_npu can do this by itself
(`auto_dispatch_capture`), but differently in each release, and with a workspace for every layer.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, cast

import torch_npu
from torch import Tensor

from hetero_moe.devices.ascend.runtime import AscendRuntime, npu
from hetero_moe.devices.card.runtime import empty, runtime
from hetero_moe.devices.card.steps import Launch, Steps
from hetero_moe.devices.ops import HostStep
from hetero_moe.errors import DeviceError


def _borrowed(value: Any) -> Any:
    """The same memory without owning it, so that later layers and other graphs can reuse it."""
    return torch_npu._C._weak_ref_tensor(value) if isinstance(value, Tensor) else value


def _workspace(operands: tuple[Tensor, ...], options: dict[str, Any]) -> Tensor:
    try:
        return cast(Tensor, torch_npu._npu_fused_infer_attention_score_get_max_workspace(*operands, **options))
    except RuntimeError as error:  # the same call has just run eagerly
        raise DeviceError(f"this CANN cannot capture attention; upgrade it, or use --enforce-eager: {error}") from None


@dataclass
class _Graph:
    native: Any
    workspace: Tensor | None = None  # layers have the same shapes and run in turn, so they share one
    calls: list[tuple[Any, Any, list[Tensor], dict[str, Any]]] = field(default_factory=list)

    def attend(self, operands: tuple[Tensor, ...], options: dict[str, Any]) -> Tensor:
        stream, queries = runtime().stream, operands[0]
        if self.workspace is None:
            self.workspace = _workspace(operands, options)
        shape = queries.transpose(0, 1).shape if options["input_layout"] == "TND_NTD" else queries.shape
        outputs = [empty(*shape, dtype=queries.dtype), empty(1, dtype=queries.dtype)]
        updated = npu.ExternalEvent()
        updated.wait(stream)
        updated.reset(stream)
        npu.graph_task_group_begin(stream)
        torch_npu.npu_fused_infer_attention_score.out(*operands, **options, workspace=self.workspace, out=outputs)
        handle = npu.graph_task_group_end(stream)
        kept = {name: _borrowed(value) for name, value in {**options, "workspace": self.workspace}.items()}
        self.calls.append((handle, updated, [*map(_borrowed, operands)], {**kept, "out": [*map(_borrowed, outputs)]}))
        return outputs[0]

    def update(self, step: HostStep) -> None:
        """Exactly once a replay. It overlaps the replay, since each layer waits only for its own."""
        stream = cast(AscendRuntime, runtime()).update_stream
        lists = {"actual_seq_lengths": step.query_starts[1:].tolist(), "actual_seq_lengths_kv": step.lengths.tolist()}
        done = 0
        with npu.stream(stream):
            try:
                for handle, updated, operands, options in self.calls:
                    npu.graph_task_update_begin(stream, handle)
                    try:
                        options.update(lists)
                        torch_npu.npu_fused_infer_attention_score.out(*operands, **options)
                    finally:
                        npu.graph_task_update_end(stream)
                    updated.record(stream)
                    done += 1
            finally:  # after an error or Ctrl-C, the graph would wait for these for good, and so would our exit
                for _, updated, _, _ in self.calls[done:]:
                    updated.record(stream)


class AscendSteps(Steps):
    _capturing: _Graph | None = None

    def attend(self, *operands: Tensor, **options: Any) -> Tensor:
        """The attention op, on a paged cache."""
        if self._capturing:
            return self._capturing.attend(operands, options)
        sums: Tensor = torch_npu.npu_fused_infer_attention_score(*operands, **options)[0]
        return sums

    def _record(self, work: Callable[[], list[Tensor]]) -> tuple[Launch, list[Tensor]]:
        self._capturing = graph = _Graph(npu.NPUGraph())
        try:
            with npu.graph(graph.native, pool=self._pool, stream=runtime().stream):
                results = work()
        finally:
            self._capturing = graph.workspace = None

        def launch(step: HostStep) -> None:
            graph.native.replay()
            graph.update(step)

        return launch, results
