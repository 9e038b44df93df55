"""A real JAX that is too old, as on Python 3.10. `make test-versions` runs this in an environment that has one."""

import jax
import pytest
import support

TRAINING = """
import jax, numpy as np

step = jax.jit(lambda w, x: w - 0.01 * jax.grad(lambda w: jax.numpy.log(x * w).sum())(w), donate_argnums=0)
w = jax.device_put(np.ones(3, "f4"))
for x in (1, 2, 0, 3):
    w = step(w, np.full(3, x, "f4"))
    print(w.tolist())
"""
# As a version would be whose number is new enough, and whose private parts are not as expected.
RENUMBERED = """
import jax, firstfault
jax.__version__ = "0.99.0"
with firstfault.watch(out="out"):
    exec(open("train.py").read())
"""
KERAS = """
import sys
sys.modules["tensorflow"] = None
import keras, numpy as np

keras.utils.set_random_seed(0)
model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
x = np.ones((8, 2), "f4")
print(model.fit(x, x[:, 0], batch_size=2, shuffle=False, verbose=0).history)
x[5] = np.nan
model.fit(x, x[:, 0], batch_size=2, shuffle=False, verbose=0)
"""
AS_A_USER = {"FIRSTFAULT_DEBUG": "0", "KERAS_BACKEND": "jax"}


@pytest.fixture
def unwatched_output(tmp_path):
    result = support.plain(TRAINING, cwd=tmp_path)
    assert result.status == 0 and "nan" in result.stdout
    return result.stdout


def test_it_is_listed_and_left_alone(tmp_path, unwatched_output):
    result = support.run(TRAINING, cwd=tmp_path)
    assert (result.status, result.stdout, result.report["verdict"]) == (0, unwatched_output, "unwatched")
    assert result.report["coverage"]["unwatched"] == [f"jax {jax.__version__} (firstfault needs 0.8.2 or later)"]


def test_private_parts_that_differ_do_no_harm(tmp_path, unwatched_output):
    result = support.plain(tmp_path / support.script(RENUMBERED, tmp_path, "outer.py"), cwd=tmp_path, env=AS_A_USER)
    assert (result.status, result.stdout, result.report["verdict"]) == (0, unwatched_output, "unwatched"), result.stderr
    assert any(gap.startswith("jax 0.99.0") for gap in result.report["coverage"]["unwatched"])


def test_keras_on_it_still_has_its_bad_step_named(tmp_path):
    plain, result = support.plain(KERAS, cwd=tmp_path, env=AS_A_USER), support.run(KERAS, cwd=tmp_path, env=AS_A_USER)
    assert (result.status, result.stdout, result.fault["step"]) == (3, plain.stdout, 6), result.stderr
    assert any("needs 0.8.2" in gap for gap in result.report["coverage"]["unwatched"])
