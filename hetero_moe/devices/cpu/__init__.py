"""The CPU device. It is a product of its own, and the reference that the cards are held to."""
