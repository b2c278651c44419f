"""Lazy tensors, their types, and the files that hold them. Nothing here knows a model."""
