"""Reading Hugging Face checkpoints into the decoder."""
