import pytest

from firstfault import _native


@pytest.fixture(params=["host", "device"])
def either_path(request):
    """Runs a test as it is, and again as FIRSTFAULT_DEVICE_PATH=1 does."""
    before = _native.device_path_forced()
    _native.force_device_path(request.param == "device")
    yield
    _native.force_device_path(before)
