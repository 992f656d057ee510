"""Training small decoders, on a corpus or on a synthetic task."""
