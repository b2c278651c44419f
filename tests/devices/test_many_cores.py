"""How the native ops cut their work for a large box. A trace runs the tasks on one thread. Nothing is timed."""

import os
import threading

import numpy as np
import psutil
import pytest

from hetero_moe import _kernels
from hetero_moe.devices.step import PAGE_SIZE, pages_for
from tests.attention_reference import assert_attends
from tests.blocks import random_rows
from tests.devices.test_kernels import run, tiled

TEAMS = [16] * 6 + [15] * 2


def logical_pool(teams):
    cpu = min(os.sched_getaffinity(0))
    context = _kernels.Context([(-1, [cpu] * team) for team in teams], _kernels.supported_isas()[0])
    context.restart_trace()
    return context


@pytest.fixture(scope="module")
def large():
    return logical_pool(TEAMS)


def tasks_by_node(trace, label):
    return [len(tasks) for job in trace if job.label == label for tasks in job.seconds]


def attend(context, keys, queries, is_latent, lengths=None):
    """One KV head. The queries are the last tokens of one sequence; or with `lengths`, one token of each of several."""
    (length, dim), pages = keys.shape, pages_for(len(keys))
    cache, graph = _kernels.KvCache(context, pages, 1, dim, dim, is_latent), _kernels.Graph(context)
    graph.write_kv(cache, keys, keys, np.arange(length, dtype=np.int32))
    graph.replay()
    starts = np.arange(len(queries) + 1) if lengths else [0, len(queries)]
    tables = np.tile(np.arange(pages, dtype=np.int32), (len(starts) - 1, 1))
    context.restart_trace()
    sequences = np.int32(starts), np.int32(lengths or [length]), tables
    return run(context, "attention", queries.shape, cache, *sequences, queries, 0.3)


@pytest.mark.parametrize("is_latent", [False, True])
@pytest.mark.parametrize("length", [5 * PAGE_SIZE + 3, 37 * PAGE_SIZE + 20, 64 * PAGE_SIZE + 1])
def test_attention_has_the_same_bits_however_it_is_cut(large, length, is_latent):
    rng = np.random.default_rng(length)
    keys, queries = rng.normal(0, 1.5, (length, 16)).astype("f4"), rng.normal(0, 1, (40, 160)).astype("f4")
    whole = attend(logical_pool([1]), keys, queries, is_latent)
    for context in (logical_pool([2, 3]), large):
        np.testing.assert_array_equal(attend(context, keys, queries, is_latent), whole)
        np.testing.assert_array_equal(
            attend(context, keys, queries[[39, 0]], is_latent, [length, length - 39]), whole[[39, 0]]
        )
    is_seen = np.arange(length - 40, length)[:, None] >= np.arange(length)
    assert_attends(whole, queries.reshape(40, 10, 16), keys[:, None], keys[:, None], is_seen, 0.3)


def test_wide_heads_merge_in_pieces_to_the_same_bits(large):
    rng = np.random.default_rng(0)
    keys, queries = rng.normal(0, 0.5, (700, 272)).astype("f4"), rng.normal(0, 0.5, (9, 4 * 272)).astype("f4")
    last = attend(large, keys, queries[-1:], True)
    np.testing.assert_array_equal(last, attend(logical_pool([1]), keys, np.tile(queries, (20, 1)), True)[-1:])


def test_attentions_scratch_does_not_grow_with_the_context():
    """48 tokens of 16 heads. Keeping each page's result would take 100 MB at 128K."""
    sizes = []
    for length in (32_768, 131_072):
        attend(context := logical_pool(TEAMS), np.ones((length, 32), "f4"), np.ones((48, 16 * 32), "f4"), True)
        sizes.append(context.shared_scratch_bytes)
    assert sizes[1] <= sizes[0] < sum(TEAMS) * _kernels.THREAD_SCRATCH_BYTES * 32 / 1024


def test_one_long_request_occupies_every_thread_and_so_does_its_merge(large):
    attend(large, np.ones((131_072, 64), "f4"), np.ones((1, 128 * 64), "f4"), True)
    trace = large.restart_trace()
    assert all(tasks >= 6 * team for tasks, team in zip(tasks_by_node(trace, "attention"), TEAMS, strict=True))
    assert sum(tasks_by_node(trace, "attention's merge")) >= 128


def experts(context, tokens):
    """Qwen3-235B's hidden size, which has only two tiles for each thread."""
    rng = np.random.default_rng(0)
    gate, down = (random_rows(rng, "Q4_0", 8 * rows, cols)[0] for rows, cols in ((32, 4096), (4096, 32)))
    layer = _kernels.ExpertLayer(*[tiled(context, "Q4_0", gate, 4096, 8)] * 2, tiled(context, "Q4_0", down, 32, 8))
    ids = np.argsort(rng.random((tokens, 8)), axis=1)[:, :4].astype(np.int32)
    x, graph, mailbox = rng.normal(0, 1, (tokens, 4096)).astype("f4"), _kernels.Graph(context), _kernels.Mailbox()
    graph.submit(mailbox, layer, x, ids, rng.random(ids.shape, np.float32), out := np.full_like(x, np.nan))
    graph.wait(mailbox)
    context.restart_trace()
    graph.replay()
    return out


def test_the_down_projection_has_many_tasks_a_thread_and_the_same_bits_in_any_waves(large):
    together = experts(large, 200)
    assert min(tasks_by_node(large.restart_trace(), "experts' down")) >= 8 * 16
    np.testing.assert_array_equal(experts(one := logical_pool([1]), 200), together)
    assert len(tasks_by_node(one.restart_trace(), "experts' down")) > 3  # waves


def test_a_matrix_of_eight_tiles_has_one_on_each_node(large):
    assert _kernels.Matrix.bytes_by_node(large, "F32", 1, 128, 16) == [16 * 16 * 4] * 8


def test_progress_shows_within_one_long_op():
    context = _kernels.Context([(-1, [min(os.sched_getaffinity(0))])], "scalar")
    matrix, x = _kernels.Matrix(context, "F32", 1, 2048, 1024), np.ones((128, 1024), np.float32)
    graph = _kernels.Graph(context)
    graph.linear([matrix], [None], x, [np.empty((128, 2048), np.float32)])
    seen = set()
    (thread := threading.Thread(target=graph.replay)).start()
    while thread.is_alive():
        seen.add(context.tasks)
    assert len(seen) > 2


def test_a_kv_cache_is_resident_at_once(large):
    before = psutil.Process().memory_info().rss
    cache = _kernels.KvCache(large, 500, 4, 128, 128, False)
    assert psutil.Process().memory_info().rss - before > 0.95 * 500 * cache.page_bytes
    pages = np.random.default_rng(0).integers(256, size=(20, cache.page_bytes), dtype=np.uint8)
    for number, data in enumerate(pages, 480):
        cache.write_page(number, data)
    for number, data in enumerate(pages, 480):
        cache.read_page(number, out := np.empty_like(data))
        np.testing.assert_array_equal(out, data)
