"""Other libraries' models, as this one's."""

from kan_kernels.interop.huggingface import from_pretrained
from kan_kernels.interop.pykan import from_pykan
from kan_kernels.interop.state_dicts import (
    from_chebykan,
    from_efficient_kan,
    from_fastkan,
    from_fourierkan,
)
from kan_kernels.interop.svm import from_sklearn
from kan_kernels.interop.torch_conv_kan import from_torch_conv_kan

__all__ = [
    "from_chebykan",
    "from_efficient_kan",
    "from_fastkan",
    "from_fourierkan",
    "from_pretrained",
    "from_pykan",
    "from_sklearn",
    "from_torch_conv_kan",
]
