"""Interleaved timing and peak memory."""

import ctypes
import platform
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

Job = Callable[[], Any]

_GLIBC = ctypes.CDLL("libc.so.6") if platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def settle() -> None:
    """Put the process in a steady state for timing."""
    # Stop glibc returning large blocks, whose page faults would slow the peers severalfold.
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_MAX, 0)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    # New threads may share one core for their first seconds, which makes every call take a tick.
    values, start = torch.zeros(1 << 18), time.perf_counter()
    for _ in range(2000):
        values.add_(1)
        if time.perf_counter() - start > 10:
            break


def median_ms(jobs: dict[str, Job], device: str = "cpu", rounds: int = 7) -> dict[str, float]:
    """Milliseconds per call. The jobs take turns, so that a busy moment hits them all alike."""

    def seconds(job: Job, calls: int) -> float:
        synchronize(device)
        start = time.perf_counter()
        for _ in range(calls):
            job()
        synchronize(device)
        return (time.perf_counter() - start) / calls

    first = {name: min(seconds(job, 1), seconds(job, 1)) for name, job in jobs.items()}
    samples: dict[str, list[float]] = {name: [] for name in jobs}
    for turn in range(rounds):
        for name, job in jobs.items():
            if turn >= 2 and first[name] > max(0.25, 5 * min(first.values())):
                continue  # slow, and far from deciding anything
            if first[name] < 0.02:
                job()  # refill the caches that the others emptied
            samples[name].append(seconds(job, max(1, int(0.02 / first[name]))))
    return {name: 1e3 * statistics.median(values) for name, values in samples.items()}


def peak_megabytes(job: Job, device: str = "cpu") -> float | None:
    """How much a call raises memory use at most: resident pages, or the GPU allocator's bytes."""
    if device.startswith("cuda"):
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        job()
        return (torch.cuda.max_memory_allocated(device) - before) / 1e6
    if not _GLIBC:
        return None
    _GLIBC.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _status_bytes("VmRSS")
    job()
    return max(_status_bytes("VmHWM") - before, 0) / 1e6


def as_cuda_graph(job: Job) -> Job:
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            job()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        job()
    return graph.replay


def _status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def synchronize(device: str) -> None:
    if device.startswith("cuda"):
        torch.cuda.synchronize(device)
