"""DeepSeek-V4's attention. All heads share one vector a token, which is both key and value.

Each token attends to a short window, and in most layers also to rows that stand for whole groups of tokens: to all
groups of 128, or to those groups of 4 that an indexer chooses. One softmax covers both, and a sink. RoPE turns the
values too, so each head's result is turned back. The heads then pass through a bottleneck for each group of them.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from hetero_moe.devices.caches import KvCache, KvLayout
from hetero_moe.devices.ops import MAX_HEAD_DIM
from hetero_moe.devices.step import T
from hetero_moe.errors import InputError
from hetero_moe.models.keys import Count, Factor, IndexGroup, IndexHeads, IndexWidth, Keys, Size, Width
from hetero_moe.models.layers.block import Block, BlockForward, Caches, Cost, attention_cost, heads_of_rank
from hetero_moe.models.layers.windows import window_keys
from hetero_moe.models.loader import Batch, Loader
from hetero_moe.models.rope import RopeParameters, Rotary
from hetero_moe.weights.params import Cut, Param, Role
from hetero_moe.weights.weight import Weight

LayerType = Literal["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]


class _Rates(Keys, frozen=True):
    compressed_sparse_attention: IndexGroup = 4
    heavily_compressed_attention: Literal[2, 4, 8, 16, 32, 64, 128] = 128


class _CompressedLayers(Keys, frozen=True):
    """An MTP layer has only its window."""

    num_hidden_layers: Count
    layer_types: tuple[LayerType, ...]
    compress_rates: _Rates = _Rates()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len(self.layer_types) < self.num_hidden_layers:
            raise ValueError("layer_types or compress_ratios has fewer than num_hidden_layers entries")
        return self


@dataclass(frozen=True)
class _Compressor:
    """Makes a row of `dim` values from each group of tokens. With overlap, the group before takes part too."""

    name: str
    hf_module: str
    dim: int
    group: int
    overlaps: bool

    @property
    def _groups(self) -> int:
        return 2 if self.overlaps else 1

    def params(self, hidden_size: int) -> Iterator[Param]:
        def own(part: str, role: Role, shape: tuple[int, ...], hf_name: str) -> Param:
            return Param(f"{self.name}_{part}", role, shape, Cut.REPLICATED, f"{self.hf_module}.{hf_name}")

        width = self._groups * self.dim
        yield own("kv", Role.FLOAT_LINEAR, (width, hidden_size), "wkv")
        yield own("gate", Role.FLOAT_LINEAR, (width, hidden_size), "wgate")
        yield own("ape", Role.VECTOR, (self.group, width), "ape")  # a bias for each place in the group
        yield own("norm", Role.NORM, (self.dim,), "norm")

    @property
    def readers(self) -> tuple[str, str]:
        return f"{self.name}_kv", f"{self.name}_gate"

    def cache(self) -> KvLayout:
        """For each token's values and gates, until its groups are whole."""
        window = self._groups * self.group
        return KvLayout(2, self._groups * self.dim, 0, is_replicated=True, window=window, frees_pages=True)

    def build(self, load: Loader[T], cache: KvCache, rotary: Rotary, epsilon: float) -> Callable[[T, Batch[T]], T]:
        ops = load.ops
        project = ops.load_joined([load[name] for name in self.readers])
        biases = np.concatenate(np.split(load[f"{self.name}_ape"].main.floats(), self._groups, axis=1))
        pool, norm = ops.load_pooling(cache, self.group, biases), load.norm(f"{self.name}_norm", epsilon)
        angles_of = load.angles(replace(rotary, lag=self.group - 1))

        def compress(x: T, batch: Batch[T]) -> T:
            pooled = pool(project(x), batch.step.windowed)
            return ops.rotate_end(norm(pooled), angles_of(batch), self.dim)

        return compress


class CompressedAttention(Block, frozen=True):
    title: ClassVar[str] = "V4 attention"
    rule_class: ClassVar[str] = "Attention"

    num_attention_heads: Count
    num_key_value_heads: Literal[1] = 1
    head_dim: int = Field(gt=0, le=MAX_HEAD_DIM // 2, multiple_of=16)
    q_lora_rank: Width
    o_groups: Count
    o_lora_rank: Width
    index_n_heads: IndexHeads
    index_head_dim: IndexWidth
    index_topk: Size  # in groups
    max_position_embeddings: Size
    rope_parameters: RopeParameters  # of the layers with groups
    window_rope_theta: float = Field(gt=1, le=1e30)  # of the others, which are never stretched
    rms_norm_eps: Factor = 1e-6
    window: Size
    frees_pages: bool
    group: int  # 0 in a layer that has only its window
    has_indexer: bool

    @classmethod
    def read(cls, config: Mapping[str, Any], layer: int) -> Self:
        layers = _CompressedLayers.model_validate(config)
        kind = layers.layer_types[layer] if layer < layers.num_hidden_layers else "sliding_attention"
        own = {"group": dict(layers.compress_rates).get(kind, 0), "has_indexer": kind == "compressed_sparse_attention"}
        return cls.model_validate({**config, **own, **window_keys({**config, "layer_types": ()}, layer)})

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.num_attention_heads % self.o_groups:
            raise ValueError("num_attention_heads is not a multiple of o_groups")
        if self.index_head_dim < self.rotary.dim:
            raise ValueError("index_head_dim is less than what partial_rotary_factor rotates")
        self.rotary.check()
        return self

    @property
    def _compressors(self) -> list[_Compressor]:
        """Attention's own, and then the indexer's."""
        own = _Compressor("attn_compressor", "self_attn.compressor", self.head_dim, self.group, self.has_indexer)
        if not self.has_indexer:
            return [own] if self.group else []
        return [
            own,
            _Compressor("indexer_compressor", "self_attn.indexer.compressor", self.index_head_dim, self.group, True),
        ]

    def params(self) -> Iterator[Param]:
        hidden, heads, dim, rank = self.hidden_size, self.num_attention_heads, self.head_dim, self.q_lora_rank
        narrowed = self.o_groups * self.o_lora_rank

        def own(name: str, role: Role, shape: tuple[int, ...], hf_name: str, cut: Cut = Cut.REPLICATED) -> Param:
            return Param(name, role, shape, cut, f"self_attn.{hf_name}")

        yield own("attn_q_a", Role.LINEAR, (rank, hidden), "wq_a")
        yield own("attn_q_a_norm", Role.NORM, (rank,), "q_norm")
        yield own("attn_q_b", Role.LINEAR, (heads * dim, rank), "wq_b", Cut.ROWS)
        yield own("attn_kv", Role.LINEAR, (dim, hidden), "wkv")
        yield own("attn_kv_a_norm", Role.NORM, (dim,), "kv_norm")
        yield own("attn_sinks", Role.VECTOR, (heads,), "attn_sink", Cut.ROWS)
        yield own("attn_output_a", Role.FLOAT_LINEAR, (narrowed, heads // self.o_groups * dim), "wo_a", Cut.ROWS)
        yield own("attn_output_b", Role.LINEAR, (hidden, narrowed), "wo_b", Cut.COLUMNS)
        for compressor in self._compressors:
            yield from compressor.params(hidden)
        if self.has_indexer:
            yield own("indexer.attn_q_b", Role.LINEAR, (self.index_n_heads * self.index_head_dim, rank), "indexer.wq_b")
            yield own("indexer.proj", Role.FLOAT_LINEAR, (self.index_n_heads, hidden), "indexer.weights_proj")

    def _attended_caches(self) -> list[KvLayout]:
        """The window's, the groups' and the indexer's, as far as the layer has them."""
        rows = KvLayout(1, self.head_dim, self.head_dim, is_latent=True, is_replicated=True)
        window = replace(rows, window=self.window, frees_pages=self.frees_pages)
        groups = replace(rows, group=self.group, is_sparse=self.has_indexer)
        index_keys = KvLayout(1, self.index_head_dim, 0, is_replicated=True, group=self.group)
        return [window, groups, index_keys][: 1 + len(self._compressors)]

    def caches(self) -> list[KvLayout]:
        return self._attended_caches() + [compressor.cache() for compressor in self._compressors]

    def cost(self, tokens: int, sequences: int, context: float) -> Cost:
        total = Cost()
        for layout in self._attended_caches():
            heads = self.num_attention_heads if layout.value_dim else self.index_n_heads
            seen = min(context, self.index_topk * self.group) if layout.is_sparse else context
            total = total.plus(attention_cost(layout, heads, tokens, sequences, seen))
        return total

    @property
    def launches(self) -> int:
        return 13 + 8 * len(self._compressors) + 3 * self.has_indexer

    @property
    def working_values(self) -> int:
        return 4 * self.num_attention_heads * self.head_dim + 2 * self.index_n_heads * self.index_head_dim

    @property
    def rotary(self) -> Rotary:
        rope = self.rope_parameters
        plain = RopeParameters.model_validate(
            {"rope_theta": self.window_rope_theta, "original_max_position_embeddings": 1}
        )
        return Rotary(rope if self.group else plain, int(self.head_dim * rope.partial_rotary_factor))

    @property
    def max_model_len(self) -> int:
        return self.rope_parameters.context_length(self.max_position_embeddings)

    def shard(self, ranks: int) -> Self:
        heads = heads_of_rank(self.num_attention_heads, ranks)
        if self.o_groups % ranks:
            raise InputError(f"--tensor-parallel-size {ranks} does not divide the {self.o_groups} groups of heads")
        return self.model_copy(update={"num_attention_heads": heads, "o_groups": self.o_groups // ranks})

    @property
    def input_readers(self) -> tuple[str, ...]:
        return "attn_q_a", "attn_kv", *(name for each in self._compressors for name in each.readers), "indexer.proj"

    def build(self, load: Loader[T], caches: Caches) -> BlockForward[T]:
        ops, dim, epsilon, count = load.ops, self.head_dim, self.rms_norm_eps, len(self._compressors)
        project, project_queries = load.projections("attn_q_a", "attn_kv"), load.linear("attn_q_b")
        latent_norm = load.norm("attn_q_a_norm", epsilon, ["attn_q_b", "indexer.attn_q_b"])
        row_norm = load.norm("attn_kv_a_norm", epsilon)
        head_norm = ops.load_bare_norm(dim, epsilon)
        angles_of, window_layout = load.angles(self.rotary), caches.paged[0].layout
        window, *groups = (
            ops.load_attention(cache, self.num_attention_heads, 1 / math.sqrt(dim)) for cache in caches.paged[:2]
        )
        compressors = [
            each.build(load, cache, self.rotary, epsilon)
            for each, cache in zip(self._compressors, caches.paged[1 + count :], strict=True)
        ]
        choose = self._build_chooser(load, caches.paged[2], compressors[1]) if self.has_indexer else None
        merge = ops.load_attention_merge(load["attn_sinks"].main.floats())
        narrow, project_output = ops.load_linear(self._by_group(load["attn_output_a"])), load.linear("attn_output_b")

        def forward(x: T, residual: T, batch: Batch[T]) -> T:
            (latent, rows), angles, window_step = project(x), angles_of(batch), window_layout.step_for(batch.step)
            rows = ops.rotate_end(row_norm(rows), angles, dim)
            window.store(rows, rows, window_step)
            if batch.only_fills_caches:  # it is an MTP layer, which has no groups
                return x
            latent = latent_norm(latent)
            queries = ops.rotate_end(head_norm(project_queries(latent)), angles, dim)
            parts = [window.attend_in_part(queries, window_step)]
            for attention in groups:
                pooled = compressors[0](x, batch)
                attention.store(pooled, pooled, batch.step)
                parts.append(
                    attention.attend_in_part(queries, batch.step, choose(x, latent, batch) if choose else None)
                )
            return project_output(narrow(ops.rotate_end(merge(parts), angles, dim, backwards=True)))

        return forward

    def _build_chooser(
        self, load: Loader[T], cache: KvCache, compress: Callable[[T, Batch[T]], T]
    ) -> Callable[[T, T, Batch[T]], T]:
        ops, angles_of = load.ops, load.angles(self.rotary)
        project_queries, weigh = load.linear("indexer.attn_q_b"), load.linear("indexer.proj")
        indexer = ops.load_indexer(cache, self.index_n_heads, self.index_topk)

        def choose(x: T, latent: T, batch: Batch[T]) -> T:
            indexer.store(compress(x, batch), batch.step)
            queries = ops.rotate_end(project_queries(latent), angles_of(batch), self.index_head_dim)
            return indexer.choose(queries, weigh(x), batch.step)

        return choose

    def _by_group(self, weight: Weight) -> Weight:
        """Files hold the groups' matrices one below another."""
        shape, weight = (self.o_groups, self.o_lora_rank, weight.main.cols), weight.without_row_scales()
        tensors = {**weight.tensors, "weight": replace(weight.main, shape=shape)}
        return replace(weight, param=replace(weight.param, shape=shape), tensors=tensors)

    def describe(self) -> str:
        chosen = self.index_topk if self.has_indexer else "all"
        groups = f", and {chosen} groups of {self.group}" if self.group else ""
        return f"{self.num_attention_heads} heads, a window of {self.window}{groups}"
