"""What a model needs of a machine: its placement, its memory, and the least time that a step could take."""
