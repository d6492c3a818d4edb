import sys

import pytest


@pytest.fixture(autouse=True)
def _seeded_torch_on_one_thread():
    """On a busy machine PyTorch's spinning threads make these small models many times slower."""
    torch = sys.modules.get("torch")
    threads = torch and torch.get_num_threads()
    if torch:
        torch.set_num_threads(1)
        torch.manual_seed(0)
    yield
    if torch:
        torch.set_num_threads(threads)
