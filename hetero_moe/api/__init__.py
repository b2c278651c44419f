"""The HTTP layer: three protocols, access control, and the operator's routes."""
