"""At which layer can each label best be read?

Usage: python layer_roles.py MODEL DATA...
"""

import sys

import layerscope as ls

name, *sets = sys.argv[1:]
model = ls.load(name)

for data in sets:
    table = ls.probe(model, data, control=False).set_index("layer")
    best = table["f1"].idxmax()
    f1, low, high = table.loc[best, ["f1", "f1_low", "f1_high"]]
    print(
        f"{data}: macro-F1 {f1:.2f} ({low:.2f} to {high:.2f}) at layer {best}, "
        f"and {table.loc['embed', 'f1']:.2f} on the embeddings"
    )
