"""The CUDA kernels under AddressSanitizer, and proof that the harness notices faults."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cuda import harness

pytestmark = pytest.mark.skipif(not harness.AVAILABLE, reason="the host harness needs g++ on Linux")

REVERSE = """
import array, sys
import _cuda
values = array.array("f", list(range(256)))
_cuda.reverse(0, values.buffer_info()[0], int(sys.argv[1]))
assert list(values) == list(range(255, -1, -1)), "wrong result"
"""


def run_sanitized(*arguments, folder=harness.ROOT):
    # The sanitizer has to find libstdc++ at start-up, to intercept torch's exceptions.
    libraries = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    settings = {
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:malloc_context_size=0",
        "CUDA_VISIBLE_DEVICES": "",
    }
    command = [sys.executable, *arguments]
    return subprocess.run(
        command, cwd=folder, env=os.environ | settings, capture_output=True, text=True
    )


def test_kernels_stay_in_bounds():
    harness.build(sanitized=True)  # here, where the compiler runs without the sanitizer
    result = run_sanitized("-m", "pytest", "-qxs", "tests/cuda/test_kernels.py")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "skipped" not in result.stdout


@pytest.mark.parametrize(
    ("fault", "symptom"),
    [
        (0, None),
        (1, "wrong result"),
        (2, "only part of a block reached a barrier"),
        (3, "only part of a warp reached a shuffle"),
        (4, "AddressSanitizer: use-after-poison"),
        (5, "AddressSanitizer: heap-buffer-overflow"),
    ],
)
def test_the_harness_notices_a_planted_fault(fault, symptom, tmp_path):
    library = harness.build(sanitized=True, sources=[Path(__file__).with_name("faulty.cu")])
    (tmp_path / "_cuda.so").symlink_to(library)
    result = run_sanitized("-c", REVERSE, str(fault), folder=tmp_path)
    assert (result.returncode == 0) == (symptom is None), result.stderr
    assert symptom is None or symptom in result.stderr
