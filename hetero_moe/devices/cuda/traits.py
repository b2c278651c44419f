"""What a plan must know of a GPU. It needs neither torch nor Triton."""

from hetero_moe.devices.card.traits import Card

# tiles.py has a reader for each of these types.
CUDA = Card(
    min_head_dim=0,
    max_model_len=1 << 20,
    launch_seconds=2.5e-6,
    tile_types=(
        "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL", "IQ4_XS", "MXFP4",
        "I4_32", "I4_32_BF16", "I4_256",
    ),
)  # fmt: skip
