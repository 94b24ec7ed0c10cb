"""Time random cases on the CPU. `ATEN_CPU_CAPABILITY=avx2` sweeps that instruction set instead."""

import argparse
import random
import statistics
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from benchmarks.case import OURS, Setting
from benchmarks.measure import settle
from benchmarks.report import table, write_results
from benchmarks.sweep.draws import DTYPES, LAYERS, Draw
from benchmarks.sweep.floors import floor_ms, probes


def measure(draw: Draw, compile_peers: bool) -> dict[str, Any]:
    torch.manual_seed(0)
    torch.compiler.reset()
    torch.set_num_threads(draw.threads)
    case = draw.case(compile_peers)
    (row,) = case.run(Setting(), probes(), rounds=3)
    multiply_adds, size = draw.least_work(case.ours)
    floor, bound = floor_ms(row["ms"], multiply_adds, case.x.dtype, size)
    return row | {"draw": asdict(draw), "floor_ms": floor, "bound": bound}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=40)
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=list(LAYERS))
    parser.add_argument("--least-width", type=int, default=1)
    parser.add_argument("--least-batch", type=int, default=1)
    parser.add_argument("--dtypes", nargs="+", choices=sorted(set(DTYPES)), default=DTYPES)
    parser.add_argument("--eager-peers", action="store_true", help="quick, but flatters ours")
    parser.add_argument("--output", type=Path, default=Path("results"), help="a folder")
    options = parser.parse_args()
    settle()
    rng = random.Random(options.seed)
    limits = (options.layers, options.least_width, options.least_batch, options.dtypes)
    draws = [Draw.random(rng, *limits) for _ in range(options.count)]
    results = [measure(draw, not options.eager_peers) for draw in tqdm(draws)]
    results.sort(key=lambda row: row["speedup"])

    header = ["case", "mode", "ours ms", "best peer", "speed-up", "ours / floor", "floor"]
    rows = [
        [row["case"], row["mode"], row["ms"][OURS], row["best_peer"], row["speedup"]]
        + [row["ms"][OURS] / row["floor_ms"], row["bound"]]
        for row in results
    ]
    print(table(header, rows))
    for layer in options.layers:
        if found := [row["speedup"] for row in results if row["draw"]["layer"] == layer]:
            mean = statistics.geometric_mean(found)
            print(f"{layer}: {len(found)} cases, geometric mean {mean:.2f}, least {min(found):.2f}")
    name = f"sweep-{torch.backends.cpu.get_cpu_capability().lower()}-seed{options.seed}.json"
    settings = {key: value for key, value in vars(options).items() if key != "output"}
    write_results(options.output / name, results, **settings)


if __name__ == "__main__":
    main()
