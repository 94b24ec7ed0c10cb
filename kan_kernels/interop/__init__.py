"""Other libraries' models, as this one's."""

from kan_kernels.interop.pykan import from_pykan
from kan_kernels.interop.state_dicts import from_efficient_kan, from_fastkan
from kan_kernels.interop.svm import from_sklearn

__all__ = ["from_efficient_kan", "from_fastkan", "from_pykan", "from_sklearn"]
