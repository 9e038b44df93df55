"""Flax NNX: a convolutional network with AdamW and running metrics, on batches of 32 images of MNIST's size."""

import jax
import numpy as np
import optax
from flax import nnx
from turns import finish, iterations


class Classifier(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.convolutions = nnx.List([nnx.Conv(1, 32, (3, 3), rngs=rngs), nnx.Conv(32, 64, (3, 3), rngs=rngs)])
        self.hidden, self.head = nnx.Linear(7 * 7 * 64, 256, rngs=rngs), nnx.Linear(256, 10, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        for convolution in self.convolutions:
            x = nnx.avg_pool(nnx.relu(convolution(x)), (2, 2), (2, 2))
        return self.head(nnx.relu(self.hidden(x.reshape(len(x), -1))))


@nnx.jit
def train(
    model: Classifier, optimizer: nnx.Optimizer, average: nnx.metrics.Average, images: jax.Array, labels: jax.Array
) -> None:
    def error(model: Classifier) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(images), labels).mean()

    loss, grads = nnx.value_and_grad(error)(model)
    average.update(values=loss)
    optimizer.update(model, grads)


model, average, random = Classifier(nnx.Rngs(0)), nnx.metrics.Average(), np.random.default_rng(0)
optimizer = nnx.Optimizer(model, optax.adamw(0.005), wrt=nnx.Param)

for _step in iterations(lambda: jax.block_until_ready(nnx.state(average))):
    train(model, optimizer, average, random.random((32, 28, 28, 1), np.float32), random.integers(10, size=32))
finish(*jax.tree.leaves(nnx.state(model)))
