"""`firstfault.keras`."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from keras_models import BACKEND, fitted, network, outcome, table

from firstfault.keras import clip_by_global_norm, clip_safely


def compiled(function):
    if BACKEND == "tensorflow":
        return __import__("tensorflow").function(function, jit_compile=True)
    return __import__("jax").jit(function) if BACKEND == "jax" else function


def clipped(clip, *gradients):
    return [
        ops.convert_to_numpy(gradient) for gradient in clip([ops.convert_to_tensor(gradient) for gradient in gradients])
    ]


def test_right_for_every_size():
    directions = [np.float64([0.6, 0, -0.48]), np.float64([[0.64]])]  # of norm 1
    for limit in (1.0, 1e-6):
        plain = lambda gradients, limit=limit: clip_by_global_norm(gradients, limit)  # noqa: E731
        for clip in (plain, compiled(plain)):
            for size in (0.0, 1e-30, 0.5, 7.0, 3e19, 1e30, 5e38):
                given = [(size * direction).astype("float32") for direction in directions]
                for found, direction, before in zip(clipped(clip, *given), directions, given, strict=True):
                    if size <= limit:
                        assert found.tobytes() == before.tobytes()
                    else:
                        np.testing.assert_allclose(found, limit * direction, rtol=1e-5)


def test_odd_gradients():
    def clip(gradients):
        return clip_by_global_norm(gradients, 1.0)

    for bad in (np.nan, np.inf):
        given = [np.float32([bad, 3]), np.float32([4])]
        np.testing.assert_equal(clipped(clip, *given), given)
    half, empty = clipped(clip, np.float16([6e4, 6e4]), np.zeros((0, 3), "float32"))
    assert half.dtype == np.float16 and empty.shape == (0, 3)
    np.testing.assert_allclose(half, 0.5**0.5, rtol=1e-3)
    assert clip([None]) == [None]


@pytest.mark.any_backend
def test_mistakes_are_refused():
    with pytest.raises(ValueError, match="0 or more"):
        clip_by_global_norm([], -1)
    with pytest.raises(ValueError, match="global_clipnorm"):
        clip_safely(keras.optimizers.SGD())
    with pytest.raises(TypeError, match="Keras optimizer"):
        clip_safely("sgd")


def test_cures_an_overflowing_fit():
    for setting, most in (({"global_clipnorm": 1.0}, 1.0), ({"clipnorm": 1.0}, 2**0.5)):
        model = network(optimizer=clip_safely(keras.optimizers.SGD(1.0, **setting)), jit_compile=BACKEND != "torch")
        before = model.get_weights()
        _, report = outcome(lambda model=model: fitted(model, [array[24:32] for array in table(r27=1e12)]))
        moved = np.hypot.reduce(
            [np.linalg.norm(new - old) for new, old in zip(model.get_weights(), before, strict=True)]
        )
        assert report["verdict"] == "healthy" and moved == pytest.approx(most, rel=1e-4)


def test_rows_of_an_embedding_that_come_twice():
    model = keras.Sequential([keras.Input((4,), dtype="int32"), layers.Embedding(5, 1), layers.Flatten()])
    model.compile(clip_safely(keras.optimizers.SGD(1.0, global_clipnorm=0.5)), "mse")
    (before,) = model.get_weights()
    model.train_on_batch(np.int32([[1, 1, 1, 2]] * 8), np.full((8, 4), 100, "float32"))
    assert np.linalg.norm(model.get_weights()[0] - before) == pytest.approx(0.5, rel=1e-4)
