"""What a plan must know of a GPU. It needs neither torch nor Triton."""

from hetero_moe.devices.card.traits import Card

# tiles.py has a reader for each of these types.
CUDA = Card(
    min_head_dim=0, max_model_len=1 << 20, tile_types=("Q4_K", "Q6_K", "Q4_0", "MXFP4", "I4_32", "I4_32_BF16", "I4_256")
)
