"""The files of a stored index, and the constants that give their arrays a meaning."""

CORPUS_FILE = "corpus.safetensors"
VOCABULARY_FILE = "vocabulary.safetensors"

# The two sides of every per-neuron array: the highest activations, then the lowest.
SIDES = ("top", "negative")
# An example keeps the activations of this many tokens on either side of its own.
BEFORE, AFTER = 15, 4
# Magnitudes fall in bins of half an octave: [1, 1.5), [1.5, 2), [2, 3), and so on. The histogram
# spans these powers of two on each side of zero, and its outer bins are open.
LOWEST_POWER, HIGHEST_POWER = -8, 12
BINS_PER_SIDE = 2 * (HIGHEST_POWER - LOWEST_POWER) + 1
N_VALUE_TOKENS = 20


def layer_file(layer: int) -> str:
    return f"layer-{layer}.safetensors"


def values_file(layer: int) -> str:
    return f"values-{layer}.safetensors"
