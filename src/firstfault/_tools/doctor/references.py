"""Computes each operation and its gradients in float64, by NumPy alone.

A function takes the gradient of its result and then its operands. It returns the result and then the gradient of each
operand. Images are NHWC and filters HWIO. Products use `einsum`, which does not call the BLAS that may be at fault.
"""

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

# Every precision holds these exactly.
NORM_EPS = 2.0**-7
RATE, BETA1, BETA2, STEP = 0.5, 0.5, 0.75, 2
ADAM_EPS = 1e-14  # too small to matter, since frameworks add it in different places


def product(a: Array, b: Array) -> Array:
    """Multiply two matrices without BLAS."""
    result: Array = np.einsum("ik,kj->ij", a, b)
    return result


def matmul(dy: Array, a: Array, b: Array) -> list[Array]:
    """Multiply two matrices."""
    return [product(a, b), product(dy, b.T), product(a.T, dy)]


def convolution(dy: Array, x: Array, w: Array) -> list[Array]:
    """Convolve with a stride of 1, padding with zeros to keep the size."""
    _, height, width, channels = x.shape
    margin = len(w) // 2
    padded = np.pad(x, [(0, 0), (margin, margin), (margin, margin), (0, 0)])
    y, dx, dw = np.zeros_like(dy), np.zeros_like(padded), np.zeros_like(w)
    for row, column in np.ndindex(*w.shape[:2]):
        window = np.s_[:, row : row + height, column : column + width]
        part, back, dw[row, column] = matmul(
            dy.reshape(-1, dy.shape[-1]), padded[window].reshape(-1, channels), w[row, column]
        )
        y += part.reshape(y.shape)
        dx[window] += back.reshape(x.shape)
    return [y, dx[:, margin:-margin, margin:-margin], dw]


def _windows(x: Array) -> Array:
    count, height, width, channels = x.shape
    return x.reshape(count, height // 2, 2, width // 2, 2, channels)


def max_pool(dy: Array, x: Array) -> list[Array]:
    """Take the maximum of each 2 by 2 window."""
    y = _windows(x).max(axis=(2, 4))
    chosen = _windows(x) == y[:, :, None, :, None]
    return [y, (chosen * dy[:, :, None, :, None]).reshape(x.shape)]


def avg_pool(dy: Array, x: Array) -> list[Array]:
    """Take the mean of each 2 by 2 window."""
    return [_windows(x).mean(axis=(2, 4)), dy.repeat(2, axis=1).repeat(2, axis=2) / 4]


def _normalized(dy: Array, x: Array, scale: Array, shift: Array, axes: tuple[int, ...]) -> list[Array]:
    spread = np.sqrt(x.var(axes, keepdims=True) + NORM_EPS)
    unit = (x - x.mean(axes, keepdims=True)) / spread
    back = dy * scale
    dx = (back - back.mean(axes, keepdims=True) - unit * (back * unit).mean(axes, keepdims=True)) / spread
    others = tuple(range(x.ndim - 1))
    return [unit * scale + shift, dx, (dy * unit).sum(others), dy.sum(others)]


def batch_norm(dy: Array, x: Array, scale: Array, shift: Array) -> list[Array]:
    """Normalize each channel over the batch."""
    return _normalized(dy, x, scale, shift, (0, 1, 2))


def layer_norm(dy: Array, x: Array, scale: Array, shift: Array) -> list[Array]:
    """Normalize each row."""
    return _normalized(dy, x, scale, shift, (-1,))


def softmax(dy: Array, x: Array) -> list[Array]:
    """Take the softmax of each row."""
    y = np.exp(x - x.max(-1, keepdims=True))
    y /= y.sum(-1, keepdims=True)
    return [y, y * (dy - (dy * y).sum(-1, keepdims=True))]


def lstm(dy: Array, x: Array, w: Array, u: Array, bias: Array) -> list[Array]:
    """Run an LSTM over `x`, batch by time by features. The gates are in the order input, forget, candidate, output."""
    y, h, c = np.zeros_like(dy), np.zeros_like(dy[:, 0]), np.zeros_like(dy[:, 0])
    steps = []
    for time in range(x.shape[1]):
        i, f, g, o = np.split(product(x[:, time], w) + product(h, u) + bias, 4, axis=1)
        i, f, g, o = 1 / (1 + np.exp(-i)), 1 / (1 + np.exp(-f)), np.tanh(g), 1 / (1 + np.exp(-o))
        steps.append((time, h, c, i, f, g, o))
        c = f * c + i * g
        h = y[:, time] = o * np.tanh(c)
    dx, dw, du, dbias, dh, dc = (np.zeros_like(array) for array in (x, w, u, bias, h, c))
    for time, h, c, i, f, g, o in reversed(steps):
        squashed = np.tanh(f * c + i * g)
        dh = dh + dy[:, time]
        dc = dc + dh * o * (1 - squashed**2)
        gates = np.hstack(
            [dc * g * i * (1 - i), dc * c * f * (1 - f), dc * i * (1 - g**2), dh * squashed * o * (1 - o)]
        )
        dx[:, time] = product(gates, w.T)
        dw += product(x[:, time].T, gates)
        du += product(h.T, gates)
        dbias += gates.sum(0)
        dh, dc = product(gates, u.T), dc * f
    return [y, dx, dw, du, dbias]


def adam(gradient: Array, weights: Array, mean: Array, square: Array) -> list[Array]:
    """Return the weights and both moments after step number STEP. It uses only operators, so JAX can compile it too."""
    mean = BETA1 * mean + (1 - BETA1) * gradient
    square = BETA2 * square + (1 - BETA2) * gradient**2
    change = RATE * mean / (1 - BETA1**STEP) / ((square / (1 - BETA2**STEP)) ** 0.5 + ADAM_EPS)
    return [weights - change, mean, square]
