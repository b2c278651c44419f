"""What a plan must know of an Ascend card. It needs no torch_npu."""

from hetero_moe.devices.card.traits import Card

# The numbers are the attention op's limits.
ASCEND = Card(min_head_dim=128, max_model_len=262144, tile_types=(), most_cache_values=(1 << 31) - 1)
