"""Text to token ids and back, from each kind of vocabulary file."""
