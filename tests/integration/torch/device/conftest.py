import pytest
import torch

from firstfault import _native


@pytest.fixture
def switch():
    """What FIRSTFAULT_DEVICE_PATH=1 does."""
    before = _native.device_path_forced()
    _native.force_device_path(True)
    yield
    _native.force_device_path(before)


@pytest.fixture(params=["forced", "cuda"])
def device(request):
    if request.param == "forced":
        request.getfixturevalue("switch")
        return "cpu"
    if not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    return "cuda"
