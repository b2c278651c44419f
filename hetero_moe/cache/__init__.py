"""The KV cache: who holds which pages, the prefix cache, and its tiers in host memory and on disk."""
