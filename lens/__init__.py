"""Looking and intervening: recording, edits, sweeps, the neuron index and the workspace."""
