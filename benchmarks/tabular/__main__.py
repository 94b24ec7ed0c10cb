"""Cross-validate the estimators and their peers: `python -m benchmarks.tabular`."""

import argparse
import json
from pathlib import Path

import torch
from threadpoolctl import threadpool_limits

from benchmarks.report import write_results
from benchmarks.tabular import summary
from benchmarks.tabular.datasets import FOLDS, HELD_BACK, SHIPPED, in_folder
from benchmarks.tabular.learners import LEARNERS
from benchmarks.tabular.scoring import score, warm_up


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--tables", nargs="+", choices=SHIPPED, default=list(SHIPPED))
    source.add_argument("--folder", type=Path, help="of CSV files, with the labels last")
    parser.add_argument("--learners", nargs="+", choices=LEARNERS, default=list(LEARNERS))
    parser.add_argument("--folds", type=int, choices=range(1, FOLDS + 1), help="only the first few")
    parser.add_argument("--update", type=Path, help="results to keep, but for those measured now")
    parser.add_argument("--output", type=Path, default=Path("results"), help="a folder")
    options = parser.parse_args()
    try:  # every file is read first, so that a bad one does not end a long run
        loaders = in_folder(options.folder) if options.folder else SHIPPED
        tables = {name: loaders[name]() for name in (loaders if options.folder else options.tables)}
    except (OSError, ValueError) as error:
        parser.error(str(error))

    results = json.loads(options.update.read_text())["results"] if options.update else {}
    torch.set_num_threads(1)
    with threadpool_limits(1):
        warm_up(options.learners)
        for name, table in tables.items():
            facts = {"rows": len(table.y), "columns": table.x.shape[1]}
            facts["classes"] = table.y.nunique() if table.has_classes else 0
            facts["held_back"] = name in HELD_BACK
            print(name, facts, "text:", table.text_columns, flush=True)
            scores = {learner: [] for learner in options.learners}
            for fold in range(len(table.folds()[: options.folds])):
                for learner, own in scores.items():
                    own.append(score(learner, table, fold))
            results[name] = facts | {"scores": results.get(name, {}).get("scores", {}) | scores}
            write_results(options.output / "tabular.json", results)
    print(*(part(results) for part in (summary.errors, summary.ratios, summary.times)), sep="\n\n")


if __name__ == "__main__":
    main()
