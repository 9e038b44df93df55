"""A federation in NumPy alone, with a weight for each column, in which one client's data is negative."""

import numpy as np
from markers import NUMBERS, TEXTS

SITES = {"north": np.ones(4), TEXTS["client"]: np.full(4, NUMBERS["value"]), "south": np.ones(4)}


def local_train(weights, x):
    return {column: w - 0.1 * (w - np.sqrt(x)) for column, w in weights.items()}


weights = {TEXTS["column"]: np.zeros(4), "age": np.zeros(4)}
for rnd in range(1, 4):
    updates = []
    for client in SITES:
        updates.append(local_train(weights, SITES[client] if rnd > 1 else np.ones(4)))
    weights = {column: np.mean([update[column] for update in updates], axis=0) for column in weights}
