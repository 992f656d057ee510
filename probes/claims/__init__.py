"""The textbook's claims about Transformers, each as a short experiment with a verdict."""
