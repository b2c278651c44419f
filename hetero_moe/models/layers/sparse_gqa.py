"""Qwen's sparse attention: GQA over the groups of tokens that an indexer has chosen, and the unfinished group.

A group's index key is the mean of its tokens', normed, and rotated as its first token is.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import ClassVar, Literal, Self

from pydantic import model_validator

from hetero_moe.devices.caches import KvLayout
from hetero_moe.devices.step import T
from hetero_moe.models.keys import IndexGroup, IndexHeads, IndexWidth, Size
from hetero_moe.models.layers.block import Caches, Cost, attention_cost
from hetero_moe.models.layers.gqa import GroupedQueryAttention
from hetero_moe.models.loader import Batch, Loader
from hetero_moe.models.norms import norm_param
from hetero_moe.weights.params import Cut, Fused, Param, Role


class SparseGroupedAttention(GroupedQueryAttention, frozen=True):
    title: ClassVar[str] = "sparse GQA"

    indexer_n_heads: IndexHeads
    indexer_kv_heads: Literal[1] = 1
    indexer_head_dim: IndexWidth
    indexer_budget: Size  # in tokens
    indexer_compress_ratio: IndexGroup

    @model_validator(mode="after")
    def _fits_indexer(self) -> Self:
        if self.indexer_budget % self.indexer_compress_ratio:
            raise ValueError("indexer_budget is not a multiple of indexer_compress_ratio")
        if self.indexer_head_dim < self.rotary.dim:
            raise ValueError("indexer_head_dim is less than what partial_rotary_factor rotates")
        return self

    def params(self) -> Iterator[Param]:
        yield from super().params()
        dim, module = self.indexer_head_dim, "self_attn.indexer"
        queries = self.indexer_n_heads * dim
        for letter, first, rows in (("q", 0, queries), ("k", queries, dim)):
            fused = Fused.run(f"{module}.index_qk_proj", first, rows, queries + dim)
            shape = (rows, self.hidden_size)
            yield Param(f"indexer.{letter}_proj", Role.FLOAT_LINEAR, shape, Cut.REPLICATED, fused.name, hf_fused=fused)
            yield norm_param(f"indexer.{letter}_norm", dim, f"{module}.{letter}_layernorm", self.norms_add_one)

    def caches(self) -> list[KvLayout]:
        """Attention's own, each token's index key, and each group's."""
        index_keys = KvLayout(1, self.indexer_head_dim, 0, is_replicated=True)
        pooled = replace(index_keys, group=self.indexer_compress_ratio)
        return [replace(super().caches()[0], is_sparse=True), index_keys, pooled]

    def cost(self, tokens: int, sequences: int, context: float) -> Cost:
        own, _, pooled = self.caches()
        scan = attention_cost(pooled, self.indexer_n_heads, tokens, sequences, context)
        return scan.plus(
            attention_cost(own, self.num_attention_heads, tokens, sequences, min(context, self.indexer_budget))
        )

    @property
    def launches(self) -> int:
        return super().launches + 10

    @property
    def working_values(self) -> int:
        return super().working_values + 2 * (self.indexer_n_heads * self.indexer_head_dim + self.indexer_budget)

    @property
    def input_readers(self) -> tuple[str, ...]:
        return *super().input_readers, "indexer.q_proj", "indexer.k_proj"

    def _build_chooser(self, load: Loader[T], caches: Caches) -> Callable[[T, Batch[T]], T | None]:
        ops, dim, group = load.ops, self.indexer_head_dim, self.indexer_compress_ratio
        project = load.projections("indexer.q_proj", "indexer.k_proj")
        query_norm, key_norm = (load.norm(f"indexer.{letter}_norm", self.rms_norm_eps) for letter in "qk")
        angles_of, group_angles_of = load.angles(self.rotary), load.angles(replace(self.rotary, lag=group - 1))
        pool = ops.load_pooling(caches.paged[1], group, None)
        indexer = ops.load_indexer(caches.paged[2], self.indexer_n_heads, self.indexer_budget // group, expands=True)

        def choose(x: T, batch: Batch[T]) -> T | None:
            queries, keys = project(x)
            indexer.store(ops.rotate(key_norm(pool(keys, batch.step)), group_angles_of(batch), dim), batch.step)
            if batch.only_fills_caches:
                return None
            return indexer.choose(ops.rotate(query_norm(queries), angles_of(batch), dim), None, batch.step)

        return choose

    def describe(self) -> str:
        return f"{super().describe()}, {self.indexer_budget} keys chosen in groups of {self.indexer_compress_ratio}"
