"""A battery of probes that shows where each kind of knowledge emerges."""
