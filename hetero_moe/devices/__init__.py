"""The device interface and its implementations."""
