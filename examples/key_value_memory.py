"""Do one layer's values promote the token that follows their key's top trigger?

Usage: python key_value_memory.py MODEL LAYER CORPUS
"""

import sys

import layerscope as ls

name, layer, corpus = sys.argv[1:]
model = ls.load(name)
neurons = ls.index(model, corpus, layers=layer, top_k=1)["component"]
index = ls.open_index(model)

rows = neurons.to_frame()
rows["promoted"] = [index.value_tokens(neuron)["promoted"][0] for neuron in neurons]
rows["next"] = [next(iter(index.examples(neuron)["next_token"]), "") for neuron in neurons]
rows = rows[rows["next"] != ""]

agrees = rows["promoted"] == rows["next"]
by_chance = rows["promoted"] == rows["next"].sample(frac=1, random_state=0).to_numpy()
print(rows[agrees].head(10))
print("agreement:", ls.mean_of(agrees).text(".2%"))
print("shuffled pairs:", ls.mean_of(by_chance).text(".2%"))
