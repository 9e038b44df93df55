"""Sets Keras up for the backend in KERAS_BACKEND. A process has only one, so the suite is run once for each."""

import os
import sys

import pytest

BACKEND = os.environ.setdefault("KERAS_BACKEND", "jax")
os.environ.update(JAX_PLATFORMS="cpu", CUDA_VISIBLE_DEVICES="", TF_CPP_MIN_LOG_LEVEL="3")
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # compiling is most of the time
if BACKEND != "tensorflow":
    sys.modules.setdefault("tensorflow", None)  # Keras would spend seconds on importing it


def pytest_configure(config):
    config.addinivalue_line("markers", "backend(*names): runs only under these backends of Keras")
    config.addinivalue_line("markers", "any_backend: does not depend on the backend, so it runs under the fastest only")


def _backends_of(item):
    if item.get_closest_marker("any_backend"):
        return ["torch"]
    return marker.args if (marker := item.get_closest_marker("backend")) else [BACKEND]


def pytest_collection_modifyitems(config, items):
    others = [item for item in items if BACKEND not in _backends_of(item)]
    items[:] = [item for item in items if item not in others]
    config.hook.pytest_deselected(items=others)


@pytest.fixture(scope="session")
def backend():
    """The name of this process's backend."""
    return BACKEND


@pytest.fixture(scope="session", autouse=True)
def _compile_once(tmp_path_factory):
    """Let JAX reuse a step that an earlier test has compiled. The tests' models share their shapes."""
    if BACKEND == "jax":
        import jax

        jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("compiled")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
