"""Runs a page's samples on the C++ kernels of an installed package, for `make release`."""

import re
import sys
from pathlib import Path

import kan_kernels as kk


def samples(page: Path) -> list[str]:
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M)


def main(page: Path) -> None:
    assert Path(kk.__file__).is_relative_to(sys.prefix), f"{kk.__file__} is not an installed copy"
    assert samples(page), f"{page} has no sample"
    with kk.use_backend("cpu"):  # a forced back end raises, rather than give way to another
        exec("\n".join(samples(page)), {})


if __name__ == "__main__":
    main(Path(sys.argv[1]))
