"""Print the versions, and fail if any of the named back ends is unavailable."""

import sys

from kan_kernels.__main__ import describe
from kan_kernels.selfcheck import why_unavailable

if __name__ == "__main__":
    describe()
    missing = [name for name in sys.argv[1:] if why_unavailable(name)]
    sys.exit(f"The report needs these back ends: {', '.join(missing)}" if missing else 0)
