"""How long a context and how large a KV pool to have, given the flags, the model and the memory."""

import logging

from hetero_moe.cache.pool import pages_for
from hetero_moe.devices.interface import PAGE_SIZE
from hetero_moe.engine.messages import EngineConfig
from hetero_moe.errors import InputError

log = logging.getLogger(__name__)


def size_cache(
    config: EngineConfig, model_len: int, page_bytes: int, spare_bytes: int, share: float
) -> tuple[int, int]:
    """Returns the context length and the number of pages. One sequence of full length always fits."""
    length = config.max_model_len or model_len
    if length > model_len:
        raise InputError(f"--max-model-len {length} is more than the model's own context here, {model_len} tokens")
    if config.kv_cache_tokens:
        pages = pages_for(config.kv_cache_tokens)
    else:
        pages = min(config.max_num_seqs * pages_for(length), int(share * spare_bytes) // page_bytes)
        pages = max(pages, pages_for(config.max_model_len or 1))
    if pages * page_bytes > spare_bytes:
        raise InputError(
            f"a KV cache of {pages * PAGE_SIZE} tokens needs {pages * page_bytes / 1e9:.1f} GB, and the weights leave "
            f"{spare_bytes / 1e9:.1f} GB; lower --max-model-len or --kv-cache-tokens"
        )
    if pages * PAGE_SIZE < length:
        if config.max_model_len:
            raise InputError(f"--kv-cache-tokens {config.kv_cache_tokens} cannot hold one context of {length} tokens")
        log.warning("the KV cache holds %d tokens, so the context is that and not %d", pages * PAGE_SIZE, length)
        length = pages * PAGE_SIZE
    return length, pages
