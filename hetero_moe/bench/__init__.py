"""Benchmarks, quality measures and the selftest, with the synthetic models that they use."""
