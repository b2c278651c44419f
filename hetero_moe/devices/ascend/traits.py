"""What a plan must know of an Ascend card. It needs no torch_npu."""

from hetero_moe.devices.card.traits import Card

# The numbers are the vendor's ops' limits.
ASCEND = Card(
    min_head_dim=128,
    max_model_len=262144,
    launch_seconds=4.7e-6,  # 4 µs, for about a sixth more launches than a GPU has
    tile_types=(),
    int4_types=("Q4_K", "Q4_0", "Q4_1", "I4_32", "I4_32_BF16", "I4_256", "Z4_32", "Z4_128"),
    widened_types=("MXFP4",),  # with triton-ascend
    most_cache_values=(1 << 31) - 1,
    longest_int8_side=65535,
    has_dynamic_w8a8=True,
    most_bank_slots=128,
    widest_unpacked_expert=1800,
)
