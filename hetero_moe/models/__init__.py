"""Architectures, written once against the device interface."""
