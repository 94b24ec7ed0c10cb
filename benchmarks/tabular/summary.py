"""Markdown tables of the results."""

from statistics import mean, median
from typing import Any

from benchmarks.report import table

OURS = "KAN"

Results = dict[str, dict[str, Any]]  # for each table, its sizes and each learner's "scores"


def errors(results: Results) -> str:
    """Our error on each table, and each peer's as a multiple of it."""
    peers, lines = _peers(results), []
    shares = {"coverage": "coverage", "wrong": "error_rate", "expected": "expected_error_rate"}
    for name, result in results.items():
        own = result["scores"].get(OURS, [])
        lines.append(
            [name + " †" * result["held_back"], f"{result['rows']:,} × {result['columns']}"]
            + [result["classes"] or None, mean(score["error"] for score in own) if own else None]
            + [(ratio := _ratio(result, peer, "error")) and f"{1 / ratio:.2f}" for peer in peers]
            + [_percent(own, measure) for measure in shares.values()]
        )
    return table(["table", "size", "classes", OURS, *peers, *shares], lines)


def ratios(results: Results) -> str:
    """Our error as a multiple of each peer's, over all the tables."""
    held_back, lines = {name: each for name, each in results.items() if each["held_back"]}, []
    for peer in _peers(results):
        if found := _ratios(results, peer, "error"):
            others = [(held_back, "error"), (results, "log_loss"), (results, "error_rate")]
            medians = [_ratios(tables, peer, measure) for tables, measure in others]
            wins = f"{sum(ratio < 1 for ratio in found)} of {len(found)}"
            lines.append([peer, wins, median(found), max(found)])
            lines[-1] += [median(each) if each else None for each in medians]
    header = ["KAN against", "better on", "median", "worst", "on †", "log loss", "error rate"]
    return table(header, lines)


def times(results: Results) -> str:
    """Our time as a multiple of each peer's."""
    lines = []
    for peer in _peers(results):
        if found := _ratios(results, peer, "seconds"):
            pairs = [_means(result, peer, "seconds") for result in results.values()]
            totals = [sum(each) for each in zip(*filter(None, pairs), strict=True)]
            wins = f"{sum(ratio < 1 for ratio in found)} of {len(found)}"
            lines.append([peer, wins, median(found), min(found), max(found), *totals])
    header = ["KAN against", "faster on", "median", "best", "worst", "KAN, s", "peer, s"]
    return table(header, lines)


def _percent(scores: list[dict[str, float]], measure: str) -> str | None:
    values = [score[measure] for score in scores if measure in score]
    return f"{mean(values):.1%}" if values else None


def _peers(results: Results) -> list[str]:
    names = dict.fromkeys(name for result in results.values() for name in result["scores"])
    return [name for name in names if name != OURS]


def _means(result: dict[str, Any], peer: str, measure: str) -> tuple[float, float] | None:
    """Ours and the peer's, over the folds on which both have this measure."""
    folds = zip(*(result["scores"].get(name, []) for name in (OURS, peer)), strict=False)
    pairs = [pair for pair in folds if all(measure in score for score in pair)]
    if not pairs:
        return None
    return mean(ours[measure] for ours, _ in pairs), mean(theirs[measure] for _, theirs in pairs)


def _ratio(result: dict[str, Any], peer: str, measure: str) -> float | None:
    means = _means(result, peer, measure)
    return means[0] / means[1] if means and means[1] else None


def _ratios(results: Results, peer: str, measure: str) -> list[float]:
    found = (_ratio(result, peer, measure) for result in results.values())
    return [ratio for ratio in found if ratio is not None]
