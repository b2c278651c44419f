"""What a plan must know of an Ascend card. It needs no torch_npu."""

from hetero_moe.devices.card.traits import Card

# The numbers are the attention op's limits.
ASCEND = Card(
    min_head_dim=128,
    max_model_len=262144,
    tile_types=(),
    int4_types=("Q4_K", "Q4_0", "Q4_1", "I4_32", "I4_32_BF16", "I4_256", "Z4_32", "Z4_128"),
    most_cache_values=(1 << 31) - 1,
)
