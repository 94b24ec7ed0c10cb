"""Measure how fast a device copies memory and multiplies matrices: no kernel can beat these."""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.measure import median_ms
from benchmarks.report import table, write_results

# A name, the dtype, and torch's float32 matmul precision.
PRODUCTS = [
    ("bfloat16", torch.bfloat16, "highest"),
    ("float16", torch.float16, "highest"),
    ("float32, TF32 allowed", torch.float32, "high"),
    ("float64", torch.float64, "highest"),
    ("float32", torch.float32, "highest"),
]


def copy_ceiling(size: int, device: str) -> dict[str, Any]:
    source = torch.randn(4 * size * size, device=device)
    ms = median_ms({"copy": partial(torch.empty_like(source).copy_, source)}, device)["copy"]
    return {"job": "copy", "rate": 2 * source.nbytes / ms / 1e6, "unit": "GB/s, read plus written"}


def product_ceiling(size: int, device: str, name: str, dtype: torch.dtype) -> dict[str, Any]:
    # Random values: zeros draw less power, and run faster than real data can.
    left, right, product = torch.randn(3, size, size, device=device).to(dtype)
    ms = median_ms({name: partial(torch.mm, left, right, out=product)}, device)[name]
    return {"job": f"product, {name}", "rate": 2 * size**3 / ms / 1e9, "unit": "TFLOP/s"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--size", type=int, default=8192, help="the side of the matrices")
    parser.add_argument("--output", type=Path, default=Path("results"), help="a folder")
    arguments = parser.parse_args()
    size, device = arguments.size, arguments.device

    results = [copy_ceiling(size, device)]
    for name, dtype, precision in PRODUCTS:
        torch.set_float32_matmul_precision(precision)
        results.append(product_ceiling(size, device, name, dtype))
    print(table(list(results[0]), [list(row.values()) for row in results]))
    write_results(arguments.output / f"ceilings-{device}.json", results, device, size=size)


if __name__ == "__main__":
    main()
