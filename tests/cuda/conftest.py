import pytest

import kan_kernels as kk
from tests.cuda import harness


@pytest.fixture
def on_host():
    """Forces the "cuda" back end, with its kernels compiled for the host."""
    if not harness.AVAILABLE:
        pytest.skip("the host harness needs g++ on Linux")
    with harness.standing_in(), kk.use_backend("cuda"):
        yield
