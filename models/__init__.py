"""The decoder, its sites, and the checkpoints and tokenizers that fill it."""
