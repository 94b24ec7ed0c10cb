"""MLP against KAN, FastKAN and MRBFN: speed, memory, and test error against training time."""

import argparse
import itertools
from functools import partial
from statistics import median
from typing import Any

import torch
from torch import nn
from tqdm import tqdm

from benchmarks.compare import models, training
from benchmarks.compare.plots import write_plots
from benchmarks.compare.tasks import PROBLEMS, Task, make_task
from benchmarks.measure import median_ms, peak_megabytes, settle
from benchmarks.report import add_machine_arguments, table, write_results

MATCHES = ("width", "parameters")
QUICK_TASKS, FULL_TASKS = ["smooth", "circles", "digits"], ["smooth", "mpg", "mnist", "poisson"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    parser.add_argument("--width", type=positive, nargs="+", default=[32, 32], help="hidden sizes")
    parser.add_argument("--batch", type=positive, default=512)
    parser.add_argument("--grid", type=positive, default=5, help="FastKAN gets 3 more centres")
    parser.add_argument("--seconds", type=float, default=1.5, help="of training per model")
    parser.add_argument("--compile", action="store_true", help="torch.compile the plain models")
    parser.add_argument("--seeds", type=positive, help="runs of each model (default: 1)")
    parser.add_argument("--tasks", nargs="+", choices=PROBLEMS, help=f"default: {QUICK_TASKS}")
    parser.add_argument(
        "--full", action="store_true", help=f"five seeds, --compile and the tasks {FULL_TASKS}"
    )
    add_machine_arguments(parser)
    options = parser.parse_args()
    options.compile |= options.full
    options.seeds = options.seeds or (5 if options.full else 1)
    options.tasks = options.tasks or (FULL_TASKS if options.full else QUICK_TASKS)
    return options


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def compare(task: Task, match: str, options: argparse.Namespace) -> list[dict[str, Any]]:
    """One row for each model, with one curve of test errors for each seed."""
    common = [task.inputs, *options.width, task.outputs]
    count = models.parameter_count("KAN", common, options.grid)
    like, batch, compiles = task.train.x, options.batch, options.compile and task.compiles

    def make(family: str, width: list[int], fused: bool = True, seed: int = 0) -> nn.Module:
        model = models.build(family, width, options.grid, fused, seed, compiles)
        for layer in model:  # the plain twins keep their knots in float32 too
            knots = getattr(layer, "knots", None)
            layer.to(like)
            if knots is not None and like.itemsize < 4:
                layer.knots = knots.to(like.device)
        return model

    rows, makers, steps = {}, {}, {}
    for family in models.FAMILIES:
        width = common
        if match == "parameters":
            width = models.width_for_count(family, common, options.grid, count)
        lr = training.best_rate(partial(make, family, width), task, batch, options.seconds)
        for fused in (True,) if family == "MLP" else (True, False):
            name = family if family == "MLP" else f"{family} {'fused' if fused else 'plain'}"
            makers[name] = partial(make, family, width, fused)
            rows[name] = {
                "title": task.title, "match": match, "model": name, "family": family,
                "plain_twin": not fused, "width": width, "lr": lr, "error_name": task.error_name,
                "parameters": models.parameter_count(family, width, options.grid),
                "curves": [], "errors": [],
            }  # fmt: skip
            # Compiling slows a very small model, so each plain one gets whichever is faster.
            for compiled in {False, compiles and (family == "MLP" or not fused)}:
                steps[name, compiled] = training.stepper(makers[name](), task, batch, compiled)[0]

    ms = median_ms(steps, options.device)
    for name, row in rows.items():
        _, row["compiled"] = best = min((key for key in ms if key[0] == name), key=ms.__getitem__)
        row["samples_per_second"] = 1e3 * batch / ms[best]
        row["peak_megabytes"] = peak_megabytes(steps[best], options.device)
    for seed, (name, row) in itertools.product(range(options.seeds), rows.items()):
        model = makers[name](seed)
        pauses = training.train(
            model, task, batch, row["lr"], options.seconds, row["compiled"], seed
        )
        row["seconds"], scores = zip(
            *((t, training.scores(model, task)) for t in pauses), strict=True
        )
        row["curves"].append([float(f"{error:.3g}") for _, error in scores])
        row["errors"].append(min(reversed(scores), key=lambda pair: pair[0])[1])
    return list(rows.values())


def main() -> None:
    options = parse_arguments()
    torch.set_num_threads(options.threads)
    settle()
    results = []
    for name, match in tqdm(list(itertools.product(options.tasks, MATCHES))):
        torch.compiler.reset()
        task = make_task(name, options.device, getattr(torch, options.dtype))
        results += [{"task": name} | row for row in compare(task, match, options)]

    header = ["task", "equal", "model", "width", "parameters", "samples/s", "peak MB", "test error"]
    keys = ["task", "match", "model", "width", "parameters", "samples_per_second", "peak_megabytes"]
    print(table(header, [[*map(row.get, keys), median(row["errors"])] for row in results]))
    stem = options.output / f"compare-{options.device}-{options.dtype}"
    names = ("width", "batch", "grid", "seconds", "compile", "seeds")
    settings = {name: getattr(options, name) for name in names}
    write_results(stem.with_suffix(".json"), results, options.device, **settings)
    for path in write_plots(results, stem):
        print(f"Wrote {path}")


if __name__ == "__main__":
    main()
