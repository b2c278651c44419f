"""Where the user wants a model's parts: the placement rules, and the grid of ranks."""
