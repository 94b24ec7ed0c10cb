"""Time back ends on the same spline layers, beside the one that is chosen automatically.

On a GPU this shows whether the cost model in `backends/costs.py` picks the fastest.
"""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

import kan_kernels as kk
from benchmarks.case import Setting, training
from benchmarks.measure import Job, median_ms
from benchmarks.report import table, write_results
from benchmarks.spline_cases import spline_layer
from kan_kernels.backends.choice import AUTO, choose
from kan_kernels.backends.interface import KernelCall
from kan_kernels.bases.options import LINEAR_SPLINE, EdgeOptions

SHAPES = [
    (65536, 64, 64, 5), (65536, 64, 64, 20), (65536, 64, 64, 50), (65536, 64, 64, 100),  # grid
    (65536, 4, 64, 5), (65536, 64, 4, 5), (65536, 16, 16, 5), (65536, 256, 256, 5),  # width
    (8192, 512, 512, 5), (8192, 1024, 1024, 5),
    (256, 64, 64, 5), (4096, 64, 64, 5), (16384, 64, 64, 5),  # batch
]  # fmt: skip


def on_backend(backend: str, job: Job) -> Tensor:
    with kk.use_backend(backend):
        return job()


def time_shape(setting: Setting, backends: list[str], shape: tuple[int, ...]) -> dict[str, Any]:
    layer, x = spline_layer(setting, *shape), setting.uniform(*shape[:2])
    step = training(layer, x)
    jobs = {backend: partial(on_backend, backend, step) for backend in backends}
    first, *others = (job().double() for job in jobs.values())
    difference = max(float((first - other).norm() / first.norm()) for other in others)
    if not difference < torch.finfo(setting.dtype).eps ** 0.5:
        raise RuntimeError(f"{shape}: the back ends' gradients differ by {difference:.3g}")
    ms = median_ms(jobs, setting.device)
    options = EdgeOptions(LINEAR_SPLINE, layer.spline_order)
    inputs = (x, None, layer.knots, *layer.parameters())
    return {
        "batch, in, out, grid": str(shape),
        **{f"{backend} ms": value for backend, value in ms.items()},
        "fastest": min(ms, key=ms.__getitem__),
        "chosen": choose(AUTO, KernelCall("edges", options, x, layer.coefficients, inputs)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--backends", nargs="+", default=["triton", "cuda", "dense"])
    parser.add_argument(
        "--dtype", default="float32", choices=["float32", "float64", "bfloat16", "float16"]
    )
    parser.add_argument(
        "--shape", nargs="+", default=SHAPES, help="BATCH,IN,OUT,GRID",
        type=lambda text: tuple(map(int, text.split(","))),
    )  # fmt: skip
    parser.add_argument("--output", type=Path, default=Path("results"), help="a folder")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    setting = Setting(arguments.device, getattr(torch, arguments.dtype))
    results = [time_shape(setting, arguments.backends, shape) for shape in tqdm(arguments.shape)]
    print(table(list(results[0]), [list(row.values()) for row in results]))
    name = f"crossover-{setting.device}-{arguments.dtype}.json"
    write_results(arguments.output / name, results, setting.device)


if __name__ == "__main__":
    main()
