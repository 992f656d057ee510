"""Reading a model without changing it: lenses, attention, weights and direct attribution."""
