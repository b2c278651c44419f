"""The one decoder that every family shares: the embedding, the layers, and the output head."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Generic

from hetero_moe.devices.ops import Ops
from hetero_moe.devices.step import HostStep, Step, T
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
    load, ops = model_load.in_layer(layer.index), model_load.ops
    mixer, ffn = (BuiltBlock(build_block(block, load), block.input_readers) for block in (layer.mixer, layer.ffn))
    forward = layer.residual.build(load, mixer, ffn)
    if not layer.prelude:
        return forward
    prelude = build_block(layer.prelude, load)

    def with_prelude(stream: Stream[T], batch: Batch[T], wanted_rows: T | None) -> Stream[T]:
        value = stream.value(ops)
        return forward(Stream(value, prelude(value, value, batch)), batch, wanted_rows)

    return with_prelude


class _Mtp(Generic[T]):
    """The multi-token prediction layer."""

    def __init__(self, layer: Layer, model_load: Loader[T], epsilon: float) -> None:
        load = model_load.in_layer(layer.index)
        self._ops, self._residual = load.ops, layer.residual
        self._token_norm = load.norm("nextn.enorm", epsilon)
        # It spans as many values as it has weights: all streams at once in Flash-Next, and each apart in V4.
        self._state_norm = load.norm("nextn.hnorm", epsilon)
        self._restore_gains = load.linear("nextn.rot") if "nextn.rot" in load else None
        self.own_head = load.linear("nextn.rotated_head") if "nextn.rotated_head" in load else None
        self._project = load.linear("nextn.eh_proj")
        self._layer = _build_layer(layer, model_load)
        self.final = layer.residual.build_final(load, of_mtp=True)

    def __call__(self, embedded: T, batch: Batch[T]) -> Stream[T]:
        """Each stream of the state is joined with the token's embedding, by the same matrix."""
        ops, step, streams = self._ops, batch.step, self._residual.streams
        assert step.hidden is not None
        tokens = _repeated(ops, self._token_norm(embedded), streams)
        state = self._restore_gains(step.hidden) if self._restore_gains else step.hidden
        pairs = ops.concat([tokens, self._state_norm(state)], streams)
        joined = self._project(ops.reshape(pairs, 2 * self._residual.hidden_size))
        return self._layer(Stream(ops.reshape(joined, self._residual.width)), batch, step.logit_rows)

    def state(self, stream: Stream[T], final: T) -> T:
        """What this layer reads of the model, or of itself: all streams if it has several, else the head's input."""
        return stream.value(self._ops) if self._residual.streams > 1 else final


class _Head(Generic[T]):
    def __init__(self, spec: ModelSpec, load: Loader[T]) -> None:
        self.final = spec.residual.build_final(load)
        self._project = load.linear("output" if "output" in load else "token_embd")
        self._ops, self._collectives, self._factor = load.ops, load.collectives, 1 / spec.logits_scaling

    def logits(self, final: T, other_head: Callable[[T], T] | None = None) -> T:
        project = other_head or self._project
        return self._collectives.all_gather(self._ops.scaled(project(final), self._factor))


class Decoder(Generic[T]):
    """A model, or one rank's share of it, loaded onto a device."""

    def __init__(self, spec: ModelSpec, load: Loader[T], progress: Progress | None = None) -> None:
        self.spec, self._ops, self._collectives, self._lookups = spec, load.ops, load.collectives, load.lookups
        layer_bytes: Counter[int | None] = Counter()
        for weight in load.weights.values():
            layer_bytes[weight.param.layer] += weight.resident_bytes
        self._embedding = load.ops.load_embedding(load["token_embd"]) if "token_embd" in load else None
        self._head = _Head(spec, load) if spec.has_head else None
        self._mtp = _Mtp(spec.mtp_layer, load, spec.rms_norm_eps) if spec.runs_mtp and spec.mtp_layer else None
        self._layers: list[LayerForward[T]] = []
        for layer in spec.layers:
            self._layers.append(_build_layer(layer, load))
            if progress:
                to_come = sum(layer_bytes[later.index] for later in spec.layers[len(self._layers) :])
                progress(layer_bytes.total() - to_come, layer_bytes.total())

    def with_lookups(self, step: HostStep) -> HostStep:
        """Reads what the step needs of a table on disk, so that no device waits for that in the middle of it."""
        if not self._lookups:
            return step
        (look_up,) = self._lookups
        assert step.ngrams is not None
        return replace(step, looked_up=look_up(step.ngrams))

    def __call__(self, step: Step[T]) -> list[T]:
        """Returns the logits of `step.logit_rows`, perhaps padded beyond the vocabulary; and with an MTP layer, every
        token's state for it too. A stage before the last returns only its streams."""
        ops, batch = self._ops, Batch(step)
        shares, *features = self._image_parts(step) or [step.tokens]
        start = step.hidden
        if start is None:
            start = self._embed(step)
            if features:
                start = ops.mix_streams(ops.concat([start, features[0]]), shares, self.spec.hidden_size)
            start = _repeated(ops, start, self.spec.residual.streams)
        stream = Stream(start)
        for layer, forward in zip(self.spec.layers[:-1], self._layers, strict=False):
            stream = _with_features(ops, forward(stream, batch, None), features, layer.index)
        last = self.spec.layers[-1]
        needs_all_rows = self._mtp or not self._head or last.ffn.reads_tokens or last.index + 1 < len(features)
        stream = self._layers[-1](stream, batch, None if needs_all_rows else step.logit_rows)
        stream = _with_features(ops, stream, features, last.index)
        if not self._head:
            return [stream.value(ops)]
        final = self._head.final(stream)
        logits = self._head.logits(ops.take_rows(final, step.logit_rows) if needs_all_rows else final)
        return [logits, self._mtp.state(stream, final)] if self._mtp else [logits]

    def predict(self, step: Step[T]) -> list[T]:
        """Runs the MTP layer on each position's state and the token after it. Returns the logits for the token after
        that one, and the layer's own states, both for `step.logit_rows`."""
        assert self._mtp and self._head
        stream = self._mtp(self._embed(step), Batch(step))
        final = self._mtp.final(stream)
        return [self._head.logits(final, self._mtp.own_head), self._mtp.state(stream, final)]

    def fill_mtp_cache(self, step: Step[T]) -> list[T]:
        """Like `predict`, but it only stores the layer's keys and values: no attention, experts or head."""
        assert self._mtp
        self._mtp(self._embed(step), Batch(step, only_fills_caches=True))
        return []

    def _image_parts(self, step: Step[T]) -> list[T]:
        if step.images is None:
            return []
        hidden = self.spec.hidden_size
        return self._ops.split(step.images, [2] + [hidden] * (self._ops.width(step.images) // hidden))

    def _embed(self, step: Step[T]) -> T:
        """Only a stage's first rank has the table. The others add zeros to its rows."""
        rows = self._embedding(step) if self._embedding else self._ops.zeros(step.tokens, self.spec.hidden_size)
        return self._ops.scaled(self._collectives.all_reduce(rows), self.spec.embedding_multiplier)


def _repeated(ops: Ops[T], x: T, streams: int) -> T:
    return ops.concat([x] * streams) if streams > 1 else x


def _with_features(ops: Ops[T], stream: Stream[T], features: list[T], layer: int) -> Stream[T]:
    """Qwen3-VL adds features from the middle of its vision encoder after each of its first layers."""
    return Stream(ops.add(stream.value(ops), features[layer + 1])) if layer + 1 < len(features) else stream
