"""Pictures: decoding them, and running transformers' processors and towers on them."""
