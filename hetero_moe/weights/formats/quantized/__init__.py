"""Other tools' quantized layers, rewritten lazily into the types that we run. Start at layers.py."""
