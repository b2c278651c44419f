"""Fused ops in Triton, written once for both cards. Each has an unfused form in card/, which is its reference."""
