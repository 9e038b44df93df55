import gc

import pytest


@pytest.fixture(scope="session", autouse=True)
def _small_heap():
    """The frameworks' million objects would be walked at each collection."""
    gc.freeze()
