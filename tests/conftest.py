import os

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when the kernels are first imported

from tests.targets import TARGETS

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=TARGETS, ids=str)
def target(request):
    """Each back end, and each instruction set of the CPU's, forced in turn."""
    with request.param.forced():
        yield request.param


@pytest.fixture(params=[each for each in TARGETS if each.is_default], ids=str)
def backend(request):
    """Each back end forced in turn, the CPU's on its best instruction set only."""
    with request.param.forced():
        yield request.param
