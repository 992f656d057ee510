"""The neuron index: what each neuron fires on, and what its value promotes."""
