"""The one decoder that every family shares: the embedding, the layers, and the output head."""

from collections import Counter
from typing import Generic

from hetero_moe.devices.ops import Step, T
from hetero_moe.models.layers.block import Block, BlockForward, Caches
from hetero_moe.models.loader import Batch, Loader
from hetero_moe.models.residuals import BuiltBlock, LayerForward, Stream
from hetero_moe.models.spec import Layer, ModelSpec
from hetero_moe.progress import Progress


def build_block(block: Block, load: Loader[T]) -> BlockForward[T]:
    paged = [load.allocate_cache(layout) for layout in block.caches()]
    states = [load.allocate_state(layout) for layout in block.states()]
    return block.build(load, Caches(paged, states))


def _build_layer(layer: Layer, model_load: Loader[T]) -> LayerForward[T]:
    load = model_load.in_layer(layer.index)
    mixer, ffn = (BuiltBlock(build_block(block, load), block.input_readers) for block in (layer.mixer, layer.ffn))
    return layer.residual.build(load, mixer, ffn)


class _Mtp(Generic[T]):
    """The multi-token prediction layer."""

    def __init__(self, layer: Layer, model_load: Loader[T], epsilon: float) -> None:
        load = model_load.in_layer(layer.index)
        self.token_norm = load.norm("nextn.enorm", epsilon)
        self.state_norm = load.norm("nextn.hnorm", epsilon)
        self.project = load.linear("nextn.eh_proj")
        self.layer = _build_layer(layer, model_load)
        self.final_norm = load.norm("nextn.shared_head_norm", epsilon)


class _Head(Generic[T]):
    def __init__(self, spec: ModelSpec, load: Loader[T]) -> None:
        self.final_norm = load.norm("output_norm", spec.rms_norm_eps)
        self._project = load.linear("output" if "output" in load else "token_embd")
        self._ops, self._collectives, self._factor = load.ops, load.collectives, 1 / spec.logits_scaling

    def logits(self, normed: T) -> T:
        return self._collectives.all_gather(self._ops.scaled(self._project(normed), self._factor))


class Decoder(Generic[T]):
    """A model, or one rank's share of it, loaded onto a device."""

    def __init__(self, spec: ModelSpec, load: Loader[T], progress: Progress | None = None) -> None:
        self.spec, self._ops, self._collectives = spec, load.ops, load.collectives
        layer_bytes: Counter[int | None] = Counter()
        for weight in load.weights.values():
            layer_bytes[weight.param.layer] += weight.nbytes
        self._embedding = load.ops.load_embedding(load["token_embd"]) if "token_embd" in load else None
        self._head = _Head(spec, load) if spec.has_head else None
        self._mtp = _Mtp(spec.mtp_layer, load, spec.rms_norm_eps) if spec.runs_mtp and spec.mtp_layer else None
        self._layers: list[LayerForward[T]] = []
        for layer in spec.layers:
            self._layers.append(_build_layer(layer, load))
            if progress:
                to_come = sum(layer_bytes[later.index] for later in spec.layers[len(self._layers) :])
                progress(layer_bytes.total() - to_come, layer_bytes.total())

    def __call__(self, step: Step[T]) -> list[T]:
        """Returns the logits of `step.logit_rows`, perhaps padded beyond the vocabulary; and with an MTP layer, every
        token's final state too. A stage before the last returns only its hidden states."""
        batch = Batch(step)
        stream = Stream(self._embed(step) if step.hidden is None else step.hidden)
        for layer in self._layers[:-1]:
            stream = layer(stream, batch, None)
        needs_all_rows = self._mtp or not self._head
        stream = self._layers[-1](stream, batch, None if needs_all_rows else step.logit_rows)
        if not self._head:
            return [stream.value(self._ops)]
        states, _ = stream.normed(self._head.final_norm)
        if self._mtp:
            return [self._head.logits(self._ops.take_rows(states, step.logit_rows)), states]
        return [self._head.logits(states)]

    def predict(self, step: Step[T]) -> list[T]:
        """Runs the MTP layer on each position's state and the token after it. Returns the logits for the token after
        that one, and the layer's own states, both for `step.logit_rows`."""
        assert self._mtp and self._head
        states, _ = self._run_mtp(Batch(step)).normed(self._mtp.final_norm)
        return [self._head.logits(states), states]

    def fill_mtp_cache(self, step: Step[T]) -> list[T]:
        """Like `predict`, but it only stores the layer's keys and values: no attention, experts or head."""
        self._run_mtp(Batch(step, only_fills_caches=True))
        return []

    def _run_mtp(self, batch: Batch[T]) -> Stream[T]:
        mtp, step = self._mtp, batch.step
        assert mtp and step.hidden is not None
        inputs = self._ops.concat([mtp.token_norm(self._embed(step)), mtp.state_norm(step.hidden)])
        return mtp.layer(Stream(mtp.project(inputs)), batch, step.logit_rows)

    def _embed(self, step: Step[T]) -> T:
        """Only a stage's first rank has the table. The others add zeros to its rows."""
        rows = self._embedding(step) if self._embedding else self._ops.zeros(step.tokens, self.spec.hidden_size)
        return self._ops.scaled(self._collectives.all_reduce(rows), self.spec.embedding_multiplier)
