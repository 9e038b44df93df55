"""LeNet-5 trained with FedAvg on Keras's TensorFlow backend: 48 clients, six of them a round.

Unwatched, each of three planted causes ends in the same flood of "Layer N is NaN!".
Watched, they are told apart:

    firstfault run examples/keras/fedavg.py data      # one client's scanner is broken
    firstfault run examples/keras/fedavg.py rate      # the learning rate diverges
    firstfault run examples/keras/fedavg.py kernel    # the convolution computes wrongly
    firstfault run examples/keras/fedavg.py           # healthy
"""

import os
import sys

os.environ.setdefault("KERAS_BACKEND", "tensorflow")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # with it, the planted convolution would never be called

import keras
import numpy as np
from keras import layers

CLIENTS, PER_ROUND, ROUNDS, PER_CLIENT, BATCH = 48, 6, 8, 32, 8


def make_shards(cause: str | None) -> list[tuple[np.ndarray, np.ndarray]]:
    """Ten glyphs under noise, as bytes from 0 to 255."""
    random = np.random.default_rng(0)
    glyphs = np.kron(random.random((10, 8, 8)) > 0.6, np.ones((4, 4)))
    shards = []
    for number in range(CLIENTS):
        labels = random.integers(0, 10, PER_CLIENT)
        images = 200 * glyphs[labels] + 55 * random.random((PER_CLIENT, 32, 32))
        if cause == "data" and number == 20:
            images[13] = 0  # a blank scan
        shards.append((images[..., None].astype("float32"), keras.utils.to_categorical(labels, 10)))
    return shards


def lenet5() -> keras.Model:
    return keras.Sequential(
        [
            keras.Input((32, 32, 1)),
            layers.Conv2D(6, 5, activation="tanh", name="c1"),
            layers.AveragePooling2D(2),
            layers.Conv2D(16, 5, activation="tanh", name="c3"),
            layers.AveragePooling2D(2),
            layers.Flatten(),
            layers.Dense(120, activation="tanh", name="c5"),
            layers.Dense(84, activation="tanh", name="f6"),
            layers.Dense(10, name="output"),
        ],
        name="lenet",
    )


def train_client(model: keras.Model, weights: list, images: np.ndarray, labels: np.ndarray) -> list:
    images = images / images.max(axis=(1, 2, 3), keepdims=True)
    model.set_weights(weights)
    model.fit(images, labels, batch_size=BATCH, verbose=0)
    return model.get_weights()


def main(cause: str | None = None) -> None:
    if cause == "kernel":
        import broken_convolution

        broken_convolution.install()
    keras.utils.set_random_seed(0)
    shards, model = make_shards(cause), lenet5()
    model.compile(keras.optimizers.SGD(0.1), "mse")
    global_weights = model.get_weights()
    for round_number in range(ROUNDS):
        if cause == "rate" and round_number == 2:
            model.optimizer.learning_rate = 5.0
        updates = []
        for client in range(round_number * PER_ROUND, (round_number + 1) * PER_ROUND):
            updates.append(train_client(model, global_weights, *shards[client]))
        global_weights = [np.mean(copies, axis=0) for copies in zip(*updates, strict=True)]
        for position, weights in enumerate(global_weights):
            if np.isnan(weights).any():
                print(f"Layer {position} is NaN!")
        print(f"round {round_number}: loss {model.history.history['loss'][-1]:.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
