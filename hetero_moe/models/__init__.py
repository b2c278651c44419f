"""Models: what each block declares, which blocks each family has, and the decoder that runs them on any device."""
