"""The CPU's attention over windows and chosen rows, and its indexer, against torch on whole matrices."""

import numpy as np
import pytest
import torch

from hetero_moe import _kernels
from hetero_moe.host.threads import start_kernels

LENGTH, PAGES, DIM = 700, [4, 0, 5, 2, 1, 3], 32
SPLITS = [[700], [300, 1, 1, 127, 271], [697, 1, 1, 1]]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float16).astype(np.float32)


def ints(values):
    return np.array(values, np.int32)


def filled(context, keys, values, is_latent=False, group=1):
    heads = 1 if is_latent or values is None else 2
    cache = _kernels.KvCache(context, 6, heads, DIM, 0 if values is None else DIM, is_latent, group)
    slots = ints([PAGES[at // 128] * 128 + at % 128 for at in range(LENGTH)])
    graph = _kernels.Graph(context)
    graph.write_kv(cache, keys, keys if values is None else values, slots)
    graph.replay()
    return cache


def in_chunks(context, chunks, record):
    """record(graph, the step's tables, its rows) returns the array that the graph will fill."""
    graph, stops = _kernels.Graph(context), np.cumsum(chunks)
    tables = [(ints([0, size]), ints([stop]), ints([PAGES])) for size, stop in zip(chunks, stops, strict=True)]
    outs = [record(graph, own, slice(stop - size, stop)) for own, size, stop in zip(tables, chunks, stops, strict=True)]
    graph.replay()
    return np.concatenate(outs)


def check_attention(isa, is_seen, is_latent, window=0, chosen=None):
    context, queries, keys = (
        start_kernels(isa=isa),
        normal(LENGTH, 4 * DIM),
        normal(LENGTH, DIM * (2 - is_latent), seed=1),
    )
    values = keys if is_latent else normal(*keys.shape, seed=2)
    cache = filled(context, keys, values, is_latent)

    def record(graph, tables, rows):
        out = np.empty_like(queries[rows])
        graph.attention(cache, *tables, queries[rows], 0.3, out, window, None if chosen is None else chosen[rows])
        return out

    got = [in_chunks(context, chunks, record) for chunks in SPLITS]
    operands = (torch.from_numpy(each).view(LENGTH, -1, DIM).transpose(0, 1) for each in (queries, keys, values))
    want = torch.nn.functional.scaled_dot_product_attention(
        *operands, torch.from_numpy(is_seen), scale=0.3, enable_gqa=True
    )
    np.testing.assert_allclose(got[0], want.transpose(0, 1).flatten(1), atol=2e-5)
    assert all(np.array_equal(each, got[0]) for each in got)


@pytest.mark.parametrize("window", [1, 20, 128, 129, 400])
def test_attention_in_a_window(isa, window):
    back = np.arange(LENGTH)[:, None] - np.arange(LENGTH)
    check_attention(isa, (back >= 0) & (back < window), is_latent=window == 128, window=window)


@pytest.mark.parametrize("is_latent", [False, True])
def test_attention_over_chosen_rows(isa, is_latent):
    rng, chosen, is_seen = (
        np.random.default_rng(0),
        np.full((LENGTH, 300), -1, np.int32),
        np.zeros((LENGTH, LENGTH), bool),
    )
    for at in range(LENGTH):
        rows = np.sort(rng.permutation(at + 1)[:300])
        chosen[at, : len(rows)], is_seen[at, rows] = rows, True
    check_attention(isa, is_seen, is_latent, chosen=chosen)


@pytest.mark.parametrize(("heads", "budget"), [(1, 150), (5, 9), (64, 40)])
def test_the_indexer_chooses_the_best_rows_and_the_earlier_of_a_tie(isa, heads, budget):
    """Small integers make every score exact, and many of them equal."""
    context, weights = start_kernels(isa=isa), normal(LENGTH, heads, seed=2).round()
    queries, keys = normal(LENGTH, heads * DIM).round(), normal(LENGTH, DIM, seed=1).round()
    cache = filled(context, keys, None)

    def record(graph, tables, rows):
        chosen = np.empty((len(queries[rows]), budget), np.int32)
        graph.choose_rows(cache, *tables, queries[rows], weights[rows], budget, chosen)
        return chosen

    scores = np.einsum("th,thk->tk", weights, np.maximum(queries.reshape(LENGTH, heads, DIM) @ keys.T, 0))
    want = np.full((LENGTH, budget), -1)
    for at, own in enumerate(scores):
        best = np.sort(np.argsort(-own[: at + 1], kind="stable")[:budget])
        want[at, : len(best)] = best
    for chunks in SPLITS:
        np.testing.assert_array_equal(in_chunks(context, chunks, record), want)
