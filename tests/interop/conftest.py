import sys

import pytest


@pytest.fixture(autouse=True)
def _one_torch_thread():
    """On a busy machine PyTorch's spinning threads make these small models many times slower."""
    torch = sys.modules.get("torch")
    threads = torch and torch.get_num_threads()
    if torch:
        torch.set_num_threads(1)
    yield
    if torch:
        torch.set_num_threads(threads)
