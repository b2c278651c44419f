"""File formats, and other tools' quantized layers."""
