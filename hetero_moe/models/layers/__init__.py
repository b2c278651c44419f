"""The blocks that layers are made of, one file for each kind."""
