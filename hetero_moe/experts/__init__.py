"""The store of routed experts, over a card's memory, the host's and the disk."""
