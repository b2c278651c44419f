"""The expert engine: weights in host memory, and the hand-off to them."""
