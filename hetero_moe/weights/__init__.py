"""Reading, checking, converting and writing checkpoints."""
