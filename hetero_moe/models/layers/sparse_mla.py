"""DeepSeek sparse attention (DSA): MLA over only the positions that an indexer has chosen for each token.

The indexer is a small attention of its own, with one narrow key for each position and no values. It still scans the
whole context, but reads a fraction of the bytes. In GLM-5.2 most layers have none, and reuse an earlier one's choices.
In GLM-5.3 it has one key for each group of tokens, and chooses whole groups, and always the unfinished one.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from hetero_moe.devices.caches import KvLayout
from hetero_moe.devices.step import Step, T
from hetero_moe.models.keys import Count, IndexGroup, IndexHeads, IndexWidth, Keys, Size, Width
from hetero_moe.models.layers.block import Caches, Cost, attention_cost
from hetero_moe.models.layers.mla import LatentAttention
from hetero_moe.models.loader import Batch, Loader
from hetero_moe.weights.params import Cut, Param, Role

_KEY_EPSILON = 1e-6


class _IndexedLayers(Keys, frozen=True):
    """The keys that say which layers have an indexer of their own. Each beats those after it. An MTP layer has one."""

    num_hidden_layers: Count
    layer_types: tuple[str, ...] = ()
    indexer_types: tuple[Literal["full", "shared"], ...] = ()
    index_topk_pattern: tuple[Literal["full", "shared"], ...] | str = Field((), union_mode="left_to_right")
    index_topk_freq: int = 1
    index_skip_topk_offset: int = 2

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        listed = self.indexer_types or self.index_topk_pattern
        if listed and (len(listed) < self.num_hidden_layers or not set(listed) <= {"full", "shared", "F", "S"}):
            raise ValueError(
                "indexer_types or index_topk_pattern must say full or shared for each of num_hidden_layers"
            )
        kinds = self.layer_types or ("",)
        if not self.includes(next((at for at, kind in enumerate(kinds) if kind != "linear_attention"), 0)):
            raise ValueError("indexer_types, index_topk_pattern or index_skip_topk_offset leaves the first no indexer")
        return self

    def includes(self, layer: int) -> bool:
        if layer >= self.num_hidden_layers:
            return True
        if listed := self.indexer_types or self.index_topk_pattern:
            return listed[layer] in ("full", "F")
        return max(layer - self.index_skip_topk_offset + 1, 0) % max(self.index_topk_freq, 1) == 0


class SparseLatentAttention(LatentAttention, frozen=True):
    title: ClassVar[str] = "sparse MLA"

    q_lora_rank: Width
    index_n_heads: IndexHeads
    index_head_dim: IndexWidth
    index_topk: Size
    indexer_rope_interleave: bool = False
    has_indexer: bool
    layer_types: tuple[Literal["indexed_attention"], ...] = Field((), repr=False)

    @classmethod
    def read(cls, config: Mapping[str, Any], layer: int) -> Self:
        return cls.model_validate({**config, "has_indexer": _IndexedLayers.model_validate(config).includes(layer)})

    @model_validator(mode="after")
    def _fits_rotary(self) -> Self:
        if self.index_head_dim < self.qk_rope_head_dim:
            raise ValueError("index_head_dim is less than qk_rope_head_dim")
        return self

    def params(self) -> Iterator[Param]:
        yield from super().params()
        yield from self._indexer_params() if self.has_indexer else ()

    def unused_params(self) -> Iterator[Param]:
        """Some GGUFs repeat an indexer in the layers that share it."""
        yield from () if self.has_indexer else self._indexer_params()

    def _indexer_params(self) -> Iterator[Param]:
        heads, dim, hidden = self.index_n_heads, self.index_head_dim, self.hidden_size

        def own(name: str, role: Role, shape: tuple[int, ...], hf_name: str) -> Param:
            """Every rank makes the same choices, which costs less than exchanging them."""
            return Param(f"indexer.{name}", role, shape, Cut.REPLICATED, f"self_attn.indexer.{hf_name}")

        yield own("attn_q_b", Role.LINEAR, (heads * dim, self.q_lora_rank), "wq_b")
        yield own("attn_k", Role.FLOAT_LINEAR, (dim, hidden), "wk")
        yield replace(own("k_norm", Role.NORM, (dim,), "k_norm"), needs_bias=True)
        yield own("proj", Role.FLOAT_LINEAR, (heads, hidden), "weights_proj")

    def caches(self) -> list[KvLayout]:
        index_keys = [KvLayout(1, self.index_head_dim, 0, is_replicated=True)] if self.has_indexer else []
        return [replace(super().caches()[0], is_sparse=True), *index_keys]

    def cost(self, tokens: int, sequences: int, context: float) -> Cost:
        latents, *index_keys = self.caches()[:2]
        cost = attention_cost(latents, self.num_attention_heads, tokens, sequences, min(context, self.index_topk))
        for layout in index_keys:
            cost = cost.plus(attention_cost(layout, self.index_n_heads, tokens, sequences, context))
        return cost

    @property
    def launches(self) -> int:
        return super().launches + 10 * self.has_indexer

    @property
    def working_values(self) -> int:
        return super().working_values + 2 * (self.index_n_heads * self.index_head_dim + self.index_topk)

    @property
    def input_readers(self) -> tuple[str, ...]:
        return *super().input_readers, "indexer.attn_k", "indexer.proj"

    @property
    def needs_earlier_layer(self) -> bool:
        return not self.has_indexer

    @property
    def serves_later_layers(self) -> bool:
        return self.has_indexer

    def _build_chooser(self, load: Loader[T], caches: Caches) -> Callable[[T, T, Batch[T]], T | None]:
        if not self.has_indexer:
            return lambda x, query_latent, batch: batch.chosen
        ops, angles_of, cache = load.ops, load.angles(self.rotary) if self.rotary else None, caches.paged[1]
        project = load.projections("indexer.attn_k", "indexer.proj")
        project_queries = load.linear("indexer.attn_q_b")
        key_norm, pool = load.norm("indexer.k_norm", _KEY_EPSILON), self._build_pooling(load, caches)
        group = cache.layout.group
        indexer = ops.load_indexer(cache, self.index_n_heads, self.index_topk // group, expands=group > 1)

        def rotated(x: T, batch: Batch[T]) -> T:
            return (
                ops.rotate(x, angles_of(batch), self.index_head_dim, self.indexer_rope_interleave) if angles_of else x
            )

        def choose(x: T, query_latent: T, batch: Batch[T]) -> T | None:
            """The makers scale all scores alike, and rotate queries and keys by one Hadamard matrix before rounding
            them to 8 bits. Neither changes the order of the scores."""
            keys, weights = project(x)
            indexer.store(pool(x, rotated(key_norm(ops.center(keys)), batch), batch.step), batch.step)
            if not batch.only_fills_caches:
                batch.chosen = indexer.choose(rotated(project_queries(query_latent), batch), weights, batch.step)
            return batch.chosen

        return choose

    def _build_pooling(self, load: Loader[T], caches: Caches) -> Callable[[T, T, Step[T]], T]:
        """From the block's input and each token's index key to the rows of the indexer's cache."""
        return lambda x, keys, step: keys

    def describe(self) -> str:
        chooser = f"{self.index_n_heads} index heads" if self.has_indexer else "an earlier layer"
        return f"{super().describe()}, {self.index_topk} keys chosen by {chooser}"


class PooledSparseLatentAttention(SparseLatentAttention, frozen=True):
    layer_types: tuple[Any, ...] = Field((), repr=False)
    qk_rope_head_dim: Literal[0] = 0
    index_kpool: IndexGroup
    index_kpool_always_select_tail: Literal[True] = True

    @model_validator(mode="after")
    def _fits_groups(self) -> Self:
        if self.index_topk % self.index_kpool:
            raise ValueError("index_topk is not a multiple of index_kpool")
        return self

    def _indexer_params(self) -> Iterator[Param]:
        yield from super()._indexer_params()
        dim, ours, theirs = self.index_head_dim, "indexer_compressor", "self_attn.indexer.index_kpool_compress"
        yield Param(f"{ours}_gate", Role.FLOAT_LINEAR, (dim, self.hidden_size), Cut.REPLICATED, f"{theirs}_gate")
        yield Param(f"{ours}_ape", Role.VECTOR, (self.index_kpool, dim), Cut.REPLICATED, f"{theirs}_ape")

    def caches(self) -> list[KvLayout]:
        """The latents, each group's index key, and each token's with its gates."""
        latents, *index_keys = super().caches()
        if not index_keys:
            return [latents]
        return [latents, replace(index_keys[0], group=self.index_kpool), replace(index_keys[0], heads=2)]

    def _build_pooling(self, load: Loader[T], caches: Caches) -> Callable[[T, T, Step[T]], T]:
        ops, gates_of = load.ops, load.linear("indexer_compressor_gate")
        pool = ops.load_pooling(caches.paged[2], self.index_kpool, load["indexer_compressor_ape"].main.floats())
        return lambda x, keys, step: pool(ops.concat([keys, gates_of(x)]), step)
