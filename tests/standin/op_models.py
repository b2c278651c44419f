"""The vendor's ops on the CPU, written from their documentation and from CANN's own checks. They assert the limits
for A2 cards, which the wrappers leave to CANN. A result of None leaves that output as it is. Nothing here may import
hetero_moe."""

import itertools
import os

import torch

RELEASE = os.environ.get("STANDIN_CANN", "8.5.0")  # whose limits hold
WIDENING_BYTES = 2 << 30  # the most that a plan may count on for one op
HALF = (torch.float16, torch.bfloat16)


def _dtype(given):
    """The wrappers take a dtype as its number."""
    return {1: torch.int8, 5: torch.float16, 12: torch.qint8, 15: torch.bfloat16}.get(given, given)


def _int8(x):
    return x.round().clamp(-128, 127).to(torch.int8)


def npu_format_cast(x, acl_format):
    assert acl_format == 29
    return x


def npu_dtype_cast(x, dtype):
    """What `to` becomes in torch_npu 2.8."""
    return x.to(dtype)


def npu_rms_norm(x, gamma, epsilon=1e-6):
    assert 2 <= x.ndim <= 8 and x.numel() and gamma.dtype in (x.dtype, torch.float32)
    assert x.shape[-gamma.ndim :] == gamma.shape
    rstd = (x.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (x.float() * rstd * gamma.float()).to(x.dtype), rstd


def npu_add_rms_norm(x1, x2, gamma, epsilon=1e-6):
    assert x1.dtype == x2.dtype == gamma.dtype and x1.shape == x2.shape
    return *npu_rms_norm(x1 + x2, gamma, epsilon), x1 + x2


def _added_and_normed(x1, x2, gamma, beta, epsilon):
    assert x1.dtype in HALF and x1.dtype == x2.dtype == gamma.dtype and x1.shape == x2.shape and gamma.ndim == 1
    assert beta is None or (beta.dtype, beta.shape) == (gamma.dtype, gamma.shape)
    normed = npu_rms_norm(x1.float() + x2.float(), gamma.float(), epsilon)[0]
    return normed if beta is None else normed + beta


def npu_add_rms_norm_cast(x1, x2, gamma, epsilon=1e-6):
    normed = _added_and_normed(x1, x2, gamma, None, epsilon)
    return normed, normed.to(x1.dtype), None, x1 + x2


def npu_add_rms_norm_quant(x1, x2, gamma, scales, zero_points, beta=None, *, epsilon=1e-6):
    pairs = {torch.float16: (torch.float32, torch.int32), torch.bfloat16: (torch.bfloat16, torch.bfloat16)}
    assert (scales.dtype, zero_points.dtype) == pairs[x1.dtype] and scales.shape == zero_points.shape == gamma.shape
    return _int8(_added_and_normed(x1, x2, gamma, beta, epsilon) / scales.float() + zero_points.float()), None, x1 + x2


def npu_add_rms_norm_dynamic_quant(x1, x2, gamma, *, beta=None, epsilon=1e-6, output_mask=()):
    assert list(output_mask) == [True, False] and x1.ndim >= 2
    levels, scales = _by_token(_added_and_normed(x1, x2, gamma, beta, epsilon))
    return levels, None, x1 + x2, scales, None


def npu_dequant_swiglu_quant(x, *, activate_left=False, quant_mode=0):
    assert activate_left and quant_mode == 1 and x.dtype is torch.bfloat16 and x.ndim == 2
    assert x.shape[1] % 128 == 0 and x.shape[1] <= 2 * 10496
    return _by_token(npu_swiglu(x.float()))


def npu_transpose_batchmatmul(x, weight, *, perm_x1, perm_y):
    heads, inner, outer = weight.shape
    assert list(perm_y) == [1, 0, 2] and list(perm_x1) in ([0, 1, 2], [1, 0, 2]) and x.dtype == weight.dtype
    assert inner % 128 == outer % 128 == 0 and max(outer, inner * (heads if perm_x1[0] else 1)) < 65536
    return torch.bmm(x.permute(*perm_x1).float(), weight.float()).transpose(0, 1).to(x.dtype)


def npu_rotary_mul(x, cos, sin, rotary_mode="half"):
    batch, positions, heads, width = x.shape
    assert rotary_mode == "half" and width % 2 == 0 and width < 896 and batch < 1000 and heads < 1000
    assert cos.shape == sin.shape == (1, positions, 1, width) and x.dtype == cos.dtype == sin.dtype
    return _turned(x, cos, sin)


def _turned(x, cos, sin):
    low, high = x.float().chunk(2, -1)
    return (x.float() * cos + torch.cat([-high, low], -1) * sin).to(x.dtype)


def npu_interleave_rope(x, cos, sin):
    assert x.ndim == 4 and x.shape[3] == 64 and x.dtype in HALF and x.dtype == cos.dtype == sin.dtype
    assert cos.shape == sin.shape == (x.shape[0], 1, x.shape[2], 64)
    return _turned(torch.cat([x[..., 0::2], x[..., 1::2]], -1), cos, sin)


def npu_swiglu(x, dim=-1):
    assert x.numel() and x.shape[dim] % 2 == 0
    first, second = x.float().chunk(2, dim)
    return (first * first.sigmoid() * second).to(x.dtype)


def npu_quantize(x, scales, zero_points, dtype, axis=1, div_mode=True):
    assert _dtype(dtype) is torch.qint8 and axis == -1 and not div_mode
    assert x.dtype == scales.dtype == zero_points.dtype and scales.shape == zero_points.shape == x.shape[-1:]
    return _int8(x.float() * scales.float() + zero_points.float())


def npu_dynamic_quant(x):
    assert x.dtype in HALF and x.ndim >= 2
    return _by_token(x)


def _by_token(x):
    scale = x.float().abs().amax(-1) / 127
    return _int8((x.float() / scale[..., None]).nan_to_num()), scale


def _int_product(x, weight):
    assert x.dtype is weight.dtype is torch.int8 and x.shape[1] == weight.shape[0] and max(weight.shape) <= 65535
    return torch.cat([x.double() @ part.double() for part in weight.split(1024, 1)], 1)


def npu_quant_matmul(x1, x2, scale, *, pertoken_scale=None, bias=None, output_dtype=torch.int8):
    dtype, product = _dtype(output_dtype), _int_product(x1, x2)
    without_tokens = (torch.float32, torch.int64) if pertoken_scale is None else (torch.float32,)
    assert scale.dtype in {torch.bfloat16: (torch.float32, torch.bfloat16), torch.float16: without_tokens}[dtype]
    assert scale.shape in (x2.shape[1:], (1,))
    if bias is not None:
        assert bias.dtype is torch.int32 and bias.shape == x2.shape[1:]
        product += bias
    product *= scale.int().view(torch.float32) if scale.dtype is torch.int64 else scale
    if pertoken_scale is not None:
        assert pertoken_scale.dtype is torch.float32 and pertoken_scale.shape == x1.shape[:1]
        product *= pertoken_scale[:, None]
    return product.to(dtype)


def npu_weight_quant_batchmatmul(
    x, weight, antiquant_scale, antiquant_offset=None, quant_scale=None, quant_offset=None, bias=None,
    antiquant_group_size=0,
):  # fmt: skip
    assert antiquant_offset is quant_scale is quant_offset is bias is None
    assert x.dtype in HALF and x.dtype == antiquant_scale.dtype and weight.dtype is torch.int8 and x.ndim == 2
    assert max(weight.shape) <= 65535
    if group := antiquant_group_size:
        assert group % 32 == 0 and group < len(weight) and len(antiquant_scale) * group == len(weight)
        antiquant_scale = antiquant_scale.repeat_interleave(group, 0)
    assert antiquant_scale.shape == weight.shape[not group :]
    return (x.float() @ (weight.to(x.dtype) * antiquant_scale).float()).to(x.dtype)


def _write_rows(table, slots, rows):
    """Of several rows for one slot, any may win on the card."""
    assert slots.min() >= 0 and slots.max() < len(table), "bad slots"
    table[slots.long()] = rows
    assert torch.equal(table[slots.long()].nan_to_num(), rows.nan_to_num()), "different rows for one slot"


def npu_scatter_nd_update_(table, indices, updates):
    assert indices.dtype in (torch.int32, torch.int64) and indices.shape == (len(updates), 1)
    _write_rows(table, indices[:, 0], updates)


def npu_kv_rmsnorm_rope_cache(kv, gamma, cos, sin, index, k_cache, ckv_cache, *, epsilon=1e-5, cache_mode="Norm"):
    assert cache_mode == "PA" and kv.shape[1:] == (1, 1, 576) and index.dtype is torch.int64
    assert k_cache.shape[1:] == (128, 1, 64) and ckv_cache.shape[1:] == (128, 1, 512) and gamma.dtype == kv.dtype
    _write_rows(ckv_cache.view(-1, 512), index, npu_rms_norm(kv[:, 0, 0, :512], gamma, epsilon)[0])
    _write_rows(k_cache.view(-1, 64), index, npu_interleave_rope(kv[..., 512:], cos, sin)[:, 0, 0])


def _attend(queries, keys, values, scale, causal, before=None):
    """One request, in [positions, heads, width]. A query sees up to `before` keys before its own. Also returns the
    logarithms of the softmaxes' sums."""
    keys, values = (each.float().repeat_interleave(queries.shape[1] // each.shape[1], 1) for each in (keys, values))
    scores = scale * torch.einsum("qhd,khd->hqk", queries.float(), keys)
    back = torch.arange(len(keys) - len(queries), len(keys))[:, None] - torch.arange(len(keys))
    if causal:
        scores.masked_fill_((back < 0) | (back > (len(keys) if before is None else before)), -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), values).to(queries.dtype), scores.logsumexp(-1).T[..., None]


def npu_fused_infer_attention_score(
    query, key, value, *, atten_mask=None, actual_seq_lengths=None, actual_seq_lengths_kv=None, block_table=None,
    query_rope=None, key_rope=None, num_heads=1, scale=1.0, input_layout="BSH", num_key_value_heads=0, sparse_mode=0,
    block_size=0, pre_tokens=None, next_tokens=None, softmax_lse_flag=False, workspace=None,
):  # fmt: skip
    kv_heads, lengths = num_key_value_heads or num_heads, actual_seq_lengths_kv
    assert query.dtype in HALF and query.dtype == key.dtype == value.dtype and query.shape[1] == num_heads <= 256
    assert len(lengths) <= 4096 and num_heads % kv_heads == 0 and len(query) <= 1 << 20
    ends = actual_seq_lengths
    sizes = [b - a for a, b in itertools.pairwise([0, *ends])]
    assert ends[-1] == len(query) and len(ends) == len(lengths)
    assert all(0 <= size <= length for size, length in zip(sizes, lengths, strict=True))
    if sparse_mode == 4:
        assert pre_tokens >= 0 and next_tokens == 0 and input_layout == "TND" and query.shape[2] in (64, 128)
    if sparse_mode in (3, 4):
        assert atten_mask.shape == (2048, 2048) and atten_mask.dtype in (torch.int8, torch.bool)
        assert atten_mask[7].tolist() == [0] * 8 + [1] * 2040
    else:
        assert sparse_mode == 0 and atten_mask is None

    if input_layout == "TND_NTD":  # absorbed MLA
        assert query.shape[2] == 512 and query_rope.shape == (*query.shape[:2], 64) and max(sizes) <= 16
        assert query_rope.dtype == key_rope.dtype == query.dtype and block_table is not None
        assert kv_heads == 1 and num_heads in [2**i for i in range(8)] and max(lengths) <= 262144
        assert key.shape[1:] == (1, block_size, 512) and key_rope.shape == (*key.shape[:3], 64)
        assert key.data_ptr() == value.data_ptr()
        queries = torch.cat([query, query_rope], -1)
        key, value = torch.cat([key, key_rope], -1)[:, 0], value[:, 0]
    else:
        assert input_layout == "TND" and query_rope is None and num_heads // kv_heads <= 64
        assert query.dtype is torch.bfloat16 or not (RELEASE < "8.5" or block_table is None)
        queries = query
        widths = query.shape[2], *(each[0].numel() // kv_heads // (block_size or 1) for each in (key, value))
        # Heads of 256 are not documented. vllm-ascend runs Qwen3-Next with them.
        assert widths in [(128, 128, 128), (256, 256, 256)] + [(192, 192, 128)] * (block_table is None), widths

    if block_table is None:
        assert lengths[-1] == len(key) and key.shape[1] == value.shape[1] == kv_heads
        contexts = [(key[a:b], value[a:b]) for a, b in itertools.pairwise([0, *lengths])]
    else:
        counts = [-(-length // 128) for length in lengths]
        assert block_size == key.shape[1] == 128 and key.ndim == 3 and key.shape[2] <= 65535 and sum(counts) <= len(key)
        assert block_table.dtype is torch.int32 and block_table.shape[1] >= max(counts)
        assert len(block_table) == len(lengths) and key.numel() < 1 << 31
        contexts = [
            [cache[pages[:count].long()].flatten(0, 1)[:length].unflatten(1, (kv_heads, -1)) for cache in (key, value)]
            for pages, count, length in zip(block_table, counts, lengths, strict=True)
        ]
    spans = zip(itertools.pairwise([0, *ends]), contexts, strict=True)
    mask = sparse_mode > 0, pre_tokens if sparse_mode == 4 else None
    results = [_attend(queries[a:b], *context, scale, *mask) for (a, b), context in spans if a < b]
    out, logs = map(torch.cat, zip(*results, strict=True))
    return out.transpose(0, 1) if input_layout == "TND_NTD" else out, logs if softmax_lse_flag else None


def _causal_contexts(cache, table, ends, lengths):
    """For each query of a paged call whose lengths are on the card: the rows that it may see."""
    assert all(each.dtype is torch.int32 for each in (table, ends, lengths)) and len(table) == len(ends) == len(lengths)
    assert cache.ndim == 4 and cache.shape[1] % 16 == 0 and cache.shape[1] <= 1024 and cache.shape[2] == 1
    for pages, (a, b), length in zip(table, itertools.pairwise([0, *ends.tolist()]), lengths.tolist(), strict=True):
        assert 0 <= b - a <= length <= len(pages) * cache.shape[1]
        rows = cache[pages[: -(-length // cache.shape[1])].long()].flatten(0, 1)
        yield from (rows[:stop] for stop in range(length - (b - a) + 1, length + 1))


def npu_lightning_indexer(
    query, key, weights, *, actual_seq_lengths_query, actual_seq_lengths_key, block_table, layout_query, layout_key,
    sparse_count=2048,
):  # fmt: skip
    assert (layout_query, layout_key) == ("TND", "PA_BSND") and query.dtype == key.dtype == weights.dtype in HALF
    assert query.shape[1] <= 64 and query.shape[2] == key.shape[3] == 128 and weights.shape == query.shape[:2]
    assert 1 <= sparse_count <= 2048 or sparse_count in range(3072, 8193, 1024)
    chosen = torch.full((len(query), 1, sparse_count), -1, dtype=torch.int32)
    contexts = _causal_contexts(key, block_table, actual_seq_lengths_query, actual_seq_lengths_key)
    for own, heads, weight, keys in zip(chosen, query.float(), weights.float(), contexts, strict=True):
        best = _best((weight @ (heads @ keys[:, 0].float().T).relu())[None], sparse_count)
        own[:, : best.shape[1]] = best
    return chosen


def npu_sparse_flash_attention(
    query, key, value, sparse_indices, scale_value, *, block_table, actual_seq_lengths_query, actual_seq_lengths_kv,
    query_rope, key_rope, layout_query, layout_kv, attention_mode=0,
):  # fmt: skip
    assert (layout_query, layout_kv, attention_mode) == ("TND", "PA_BSND", 2) and key.data_ptr() == value.data_ptr()
    assert query.shape[1] in [2**i for i in range(8)] and query.dtype == key.dtype == query_rope.dtype in HALF
    assert query.shape[2] == key.shape[3] == 512 and query_rope.shape[2] == key_rope.shape[3] == 64
    assert sparse_indices.dtype is torch.int32 and sparse_indices.shape[:2] == (len(query), 1)
    lengths, sums = (actual_seq_lengths_query, actual_seq_lengths_kv), []
    contexts = _causal_contexts(torch.cat([key, key_rope], -1), block_table, *lengths)
    for heads, (chosen,), keys in zip(torch.cat([query, query_rope], -1), sparse_indices, contexts, strict=True):
        keys = keys[chosen[: (chosen >= 0).sum()].long()]  # the padding must come last
        sums.append(_attend(heads[None], keys, keys[..., :512], scale_value, False)[0])
    return torch.cat(sums)


def _best(scores, k):
    return scores.sort(descending=True, stable=True).indices[:, :k]  # ties go to the lower id


def npu_moe_gating_top_k(
    x, k, *, bias=None, k_group=1, group_count=1, group_select_mode=0, norm_type=0, routed_scaling_factor=1.0
):
    experts, size = x.shape[1], x.shape[1] // group_count
    assert group_count * -(-size // 32) * 32 <= 2048 and x.dtype is torch.float32
    assert experts <= 2048 and experts % group_count == 0 and size > 2 and k <= k_group * size
    assert bias is None or (bias.dtype == x.dtype and bias.shape == (experts,))
    scores = x.float().sigmoid() if norm_type else x.float().softmax(-1)
    biased = (scores if bias is None else scores + bias).unflatten(1, (group_count, size))
    group_scores = biased.sort(descending=True).values[..., : 1 + group_select_mode].sum(-1)
    kept = torch.zeros_like(group_scores, dtype=torch.bool).scatter(1, _best(group_scores, k_group), True)
    ids = _best(biased.masked_fill(~kept[..., None], -torch.inf).flatten(1), k)
    weights = scores.gather(1, ids)
    if norm_type:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return (weights * routed_scaling_factor).to(x.dtype), ids.int()


def npu_moe_gating_top_k_softmax(x, finished=None, k=1):
    assert k <= 1024 and finished is None
    scores = x.float().softmax(-1)
    return scores.gather(1, _best(scores, k)).to(x.dtype), _best(scores, k).int()


def npu_moe_init_routing_v2(
    x, expert_idx, *, active_num, expert_num, expert_tokens_num_type, expert_tokens_num_flag, quant_mode=-1,
    active_expert_range,
):  # fmt: skip
    assert (active_num, expert_tokens_num_type, expert_tokens_num_flag) == (expert_idx.numel(), 1, True)
    assert quant_mode in (-1, 1) and expert_num <= 10240
    first, stop = active_expert_range
    assert expert_idx.dtype is torch.int32 and expert_idx.max() < expert_num and 0 <= first < stop <= expert_num
    ids = expert_idx.flatten()
    is_active = (first <= ids) & (ids < stop)
    order = ids.where(is_active, expert_num).argsort(stable=True)
    rows, places = x[order // expert_idx.shape[1]], order.argsort().int().where(is_active, -1)
    counts = ids.bincount(minlength=expert_num)[first:stop]
    if quant_mode < 0:
        return rows.where(is_active[order, None], torch.nan), places, counts
    rows, scales = npu_dynamic_quant(rows)
    return rows, places, counts, scales.where(is_active[order], torch.nan)


def _int4_levels(packed):
    """Eight signed nibbles to a word, lowest first."""
    return (packed[..., None] << torch.arange(28, -1, -4, dtype=torch.int32) >> 28).flatten(1)


def _w4a16_products(x, weight, scale, offset, counts):
    experts, inner, words = weight.shape
    assert weight.dtype is torch.int32 and x.dtype in HALF and x.dtype == scale.dtype == offset.dtype
    assert scale.shape == offset.shape and scale.shape[::2] == (experts, 8 * words) and inner % scale.shape[1] == 0
    assert x.shape[1] == inner < 65536 and 8 * words < 65536
    if min(inner, 8 * words) <= (1800 if x.dtype is torch.float16 else 800):  # or else it may take its fast branch
        assert 2 * experts * inner * 8 * words <= WIDENING_BYTES, "its workspace holds all slots in 16 bits"
    out = torch.full((len(x), 8 * words), torch.nan, dtype=x.dtype)
    for at, own in _groups(counts):
        levels = _int4_levels(weight[at]).unflatten(0, (scale.shape[1], -1))
        values = (levels.to(x.dtype) + offset[at, :, None]) * scale[at, :, None]
        out[own] = (x[own].float() @ values.flatten(0, 1).float()).to(x.dtype)
    return out


def _groups(counts):
    starts = [0, *counts.cumsum(0).tolist()]
    return [(at, slice(*starts[at : at + 2])) for at in counts.nonzero()[:, 0].tolist()]


def _w4a8_product(x, packed, scale, bias):
    """The kernel takes 8 from each activation, and leaves it to the bias to put that right."""
    levels = _int4_levels(packed)
    scales = scale.to(torch.int32).view(torch.float32)
    assert len(scales) == 1 or len(levels) == 256 * len(scales)
    return (x.float() - 8) @ (levels.unflatten(0, (len(scales), -1)) * scales[:, None]).flatten(0, 1) + bias


def npu_grouped_matmul(
    x, weight, *, group_list, split_item, group_type, group_list_type, output_dtype, scale=None, per_token_scale=None,
    bias=None, antiquant_scale=None, antiquant_offset=None,
):  # fmt: skip
    (x,), (weight,), dtype = x, weight, _dtype(output_dtype)
    assert (split_item, group_type, group_list_type) == (2, 0, 1) and 2 <= len(weight) <= 1024
    assert group_list.dtype is torch.int64 and group_list.sum() <= len(x) and len(group_list) == len(weight)
    if antiquant_scale:
        assert dtype is x.dtype and not (scale or per_token_scale or bias)
        return _w4a16_products(x, weight, *antiquant_scale, *antiquant_offset, group_list)
    if weight.dtype in HALF:
        assert dtype is x.dtype is weight.dtype and not (scale or per_token_scale or bias)
        assert x.shape[1] == weight.shape[1] and max(weight.shape[1:]) < 65536
        out = torch.full((len(x), weight.shape[2]), torch.nan, dtype=dtype)
        for at, own in _groups(group_list):
            out[own] = (x[own].float() @ weight[at].float()).to(dtype)
        return out
    (scale,), (token_scale,) = scale, per_token_scale
    if is_w4a8 := weight.dtype is torch.int32:
        assert (scale.dtype, scale.ndim, bias[0].dtype) == (torch.int64, 3, torch.float32)
    else:
        assert scale.dtype is {torch.bfloat16: torch.bfloat16, torch.float16: torch.float32}[dtype] and not bias
    out = torch.full((len(x), scale.shape[-1]), torch.nan)
    for at, own in _groups(group_list):
        if is_w4a8:
            out[own] = _w4a8_product(x[own], weight[at], scale[at], bias[0][at])
        else:
            out[own] = _int_product(x[own], weight[at]) * scale[at]
    return (out * token_scale[:, None]).to(dtype)


def npu_moe_token_unpermute(rows, sorted_indices, probs):
    assert sorted_indices.dtype is torch.int32 and probs.shape[1] <= 512 and probs.dtype == rows.dtype
    # Documented as all distinct, but vllm-ascend repeats one under weights of 0.
    weighed = sorted_indices[probs.flatten() != 0]
    assert len(weighed.unique()) == len(weighed) and 0 <= sorted_indices.min() <= sorted_indices.max() < len(rows)
    return (rows[sorted_indices.long()].float().unflatten(0, probs.shape) * probs[..., None]).sum(1).to(rows.dtype)
