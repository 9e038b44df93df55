"""What differs between versions of JAX. `make test-versions` runs this suite with the oldest and the newest."""

import jax
import jax.numpy as jnp
import pytest
import support
from jaxing import squared_error, train, unharmed
from verdicts import check, fault_of, outcome, table

from firstfault._integrations.jax import compat


def test_the_native_path_can_tell_that_a_call_is_not_traced():
    def holds():
        return [setting.value is value for setting, value in compat.usual_settings()]

    inside = []
    jax.jit(lambda: inside.extend(holds()))()
    assert holds() == [True] * 3 and not all(inside)


def test_functions_that_newer_versions_keep_as_one_equation():
    def features(x):
        bins = jnp.searchsorted(jnp.float32([1.3, 1.6]), x) + jnp.nonzero(x > 0, size=1)[0]
        return jnp.log(jnp.ldexp(x, bins - jnp.frexp(x)[1]))

    unharmed(lambda: train(squared_error(features), table()))
    fault = fault_of(lambda: train(squared_error(features), table(r27=0.0)))
    check(fault, code="FF0101", step=3, op="log", line="jnp.log(", sample=27)
    assert any("float64" in note for note in fault["notes"])


def test_a_version_that_is_too_old_is_left_alone(monkeypatch):
    monkeypatch.setattr(jax, "__version__", "0.8.1")
    kind, report = outcome(lambda: type(jax.jit(jnp.negative)))
    assert (kind.__name__, report["verdict"]) == ("PjitFunction", "unwatched")
    assert report["coverage"]["unwatched"] == ["jax 0.8.1 (firstfault needs 0.8.2 or later)"]


@pytest.mark.parametrize("moved", ["jax.tree_util.default_registry", "jax._src.core.trace_state_clean"])
def test_a_version_that_lacks_what_the_native_path_reads_is_left_alone(tmp_path, moved):
    source = f"""
        import firstfault, jax, numpy as np

        step, start = lambda w: w - 0.25 * jax.grad(lambda w: (w * w).sum())(w), np.ones(2, "f4")
        jax.jit(step)(start)
        del {moved}
        jax.__version__ = "0.99.0"
        for _ in range(2):
            with firstfault.watch(out="out"):
                print(jax.jit(step)(start).tolist())
    """
    result = support.plain(source, cwd=tmp_path, env={"FIRSTFAULT_DEBUG": "0"})
    assert (result.status, result.stdout, result.report["verdict"]) == (0, "[0.5, 0.5]\n" * 2, "unwatched"), (
        result.stderr
    )
    (gap,) = result.report["coverage"]["unwatched"]
    assert gap.startswith("jax 0.99.0, which is newer than any that was tested (") and moved.split(".")[-1] in gap
