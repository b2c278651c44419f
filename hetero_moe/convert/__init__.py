"""Writing models: merge, quantize, and getting a model ready to serve."""
