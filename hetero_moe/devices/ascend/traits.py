"""What a plan must know of an Ascend card. It needs no torch_npu."""

from hetero_moe.devices.card.traits import Card

ASCEND = Card(min_head_dim=128, max_model_len=262144, tile_types=())  # the first two are the attention op's limits
