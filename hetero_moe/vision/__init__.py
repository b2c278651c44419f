"""Images: decoding them, and running transformers' processors and vision encoders on them."""
