import numpy as np


def local_training(w, target, lr=0.1):
    gradient = w - target
    return w - lr * gradient


w_global = np.zeros(2)
for rnd in range(3):
    counts = np.array([2 - rnd, 2 - rnd])
    updates = [local_training(w_global, client) for client in range(2)]
    w_global = (counts / counts.sum()) @ np.array(updates)
