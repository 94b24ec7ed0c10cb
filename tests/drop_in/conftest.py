import pytest

from tests.drop_in.layers import LAYERS


@pytest.fixture(params=LAYERS)
def make(request):
    """Each kind of layer, as `make(in_features, out_features, device=..., dtype=...)`."""
    return LAYERS[request.param]
