"""Linear probes: collecting activations, splitting, fitting, saving and erasing."""
