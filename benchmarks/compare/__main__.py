"""MLP against KAN, FastKAN and MRBFN: speed, memory, and test error against training time."""

import argparse
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from tqdm import tqdm

from benchmarks.compare import models, training
from benchmarks.compare.plots import write_plots
from benchmarks.compare.tasks import Task, make_tasks
from benchmarks.measure import median_ms, peak_megabytes, settle
from benchmarks.report import add_machine_arguments, table, write_results

MATCHES = ("width", "parameters")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    parser.add_argument("--width", type=positive, nargs="+", default=[32, 32], help="hidden sizes")
    parser.add_argument("--batch", type=positive, default=512)
    parser.add_argument("--grid", type=positive, default=5, help="FastKAN gets 3 more centres")
    parser.add_argument("--seconds", type=float, default=1.5, help="of training per model")
    parser.add_argument("--compile", action="store_true", help="torch.compile the plain models")
    add_machine_arguments(parser)
    return parser.parse_args()


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def compare(task: Task, match: str, options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    common = [task.inputs, *options.width, task.outputs]
    count = models.parameter_count("KAN", common, options.grid)
    like, batch = task.train[0], options.batch

    def make(family: str, width: list[int], fused: bool = True) -> nn.Module:
        model = models.build(family, width, options.grid, fused)
        for layer in model:  # the plain twins keep their knots in float32 too
            knots = getattr(layer, "knots", None)
            layer.to(like)
            if knots is not None and like.itemsize < 4:
                layer.knots = knots.to(like.device)
        compiled = options.compile and (family == "MLP" or not fused)
        return torch.compile(model, dynamic=False) if compiled else model

    rows, makers = {}, {}
    for family in models.FAMILIES:
        width = common
        if match == "parameters":
            width = models.width_for_count(family, common, options.grid, count)
        lr = training.best_rate(partial(make, family, width), task, batch, options.seconds)
        for fused in (True,) if family == "MLP" else (True, False):
            name = family if family == "MLP" else f"{family} {'fused' if fused else 'plain'}"
            makers[name] = partial(make, family, width, fused)
            rows[name] = {
                "task": task.name, "match": match, "model": name, "family": family,
                "plain_twin": not fused, "width": width, "lr": lr, "error_name": task.error_name,
                "parameters": models.parameter_count(family, width, options.grid),
            }  # fmt: skip

    steps = {name: training.stepper(makers[name](), task, batch)[0] for name in rows}
    ms = median_ms(steps, options.device)
    for name, row in rows.items():
        model, (x, y) = makers[name](), task.test

        def error(model: nn.Module = model, x: torch.Tensor = x, y: torch.Tensor = y) -> float:
            return task.error(model(x), y)

        yield row | {
            "samples_per_second": 1e3 * batch / ms[name],
            "peak_megabytes": peak_megabytes(steps[name], options.device),
            "curve": training.train(model, task, batch, row["lr"], options.seconds, error),
        }


def main() -> None:
    options = parse_arguments()
    torch.set_num_threads(options.threads)
    settle()
    tasks = make_tasks(options.device, getattr(torch, options.dtype))
    results = []
    with tqdm(total=len(tasks) * len(MATCHES) * (2 * len(models.FAMILIES) - 1)) as bar:
        for task in tasks:
            for match in MATCHES:
                torch.compiler.reset()
                for row in compare(task, match, options):
                    results.append(row)
                    bar.update()

    header = ["task", "equal", "model", "width", "parameters", "samples/s", "peak MB", "test error"]
    keys = ["task", "match", "model", "width", "parameters", "samples_per_second", "peak_megabytes"]
    print(table(header, [[*map(row.get, keys), row["curve"][-1][1]] for row in results]))
    stem = options.output / f"compare-{options.device}-{options.dtype}"
    settings = {
        name: getattr(options, name) for name in ("width", "batch", "grid", "seconds", "compile")
    }
    write_results(stem.with_suffix(".json"), results, options.device, **settings)
    for path in write_plots(results, stem):
        print(f"Wrote {path}")


if __name__ == "__main__":
    main()
