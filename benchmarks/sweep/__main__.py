"""`python -m benchmarks.sweep [--seed N] [--chart FILE] [CASE...]`. Run nothing else meanwhile."""

import argparse
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import geometric_mean

import numpy as np

from benchmarks.measure import clocked, interleave, print_table


def measure(seed: int, indices: list[int]) -> dict[str, dict[str, float]]:
    """Stock Keras's time over ours, by case and interface."""
    from benchmarks.sweep import cases, interfaces

    ratios: dict[str, dict[str, float]] = {}
    for case in (cases.draw(seed, index) for index in indices or range(len(cases.KINDS))):
        by_name = ratios[str(case)] = {}
        with tempfile.TemporaryDirectory() as folder, ExitStack() as cleanup:
            for name, ours, stock in interfaces.pairs(case, Path(folder), cleanup):
                answers = ours(), stock()
                if not (case.noisy and name in interfaces.TRAINING):  # each side draws its own noise
                    np.testing.assert_allclose(*answers, rtol=2e-3, atol=1e-4, err_msg=f"{case}: {name}")
                samplers = {"ours": clocked(ours, 0.04), "stock": clocked(stock, 0.04)}
                times = interleave(samplers, rounds=1 if name.startswith("eager") else 5, warm_up=False)
                by_name[name] = times["stock"] / times["ours"]
        print(f"{case}:", ", ".join(f"{name} {ratio:.2f}x" for name, ratio in by_name.items()), flush=True)
    return ratios


def by_interface(ratios: dict[str, dict[str, float]], convolutional: bool) -> dict[str, list[float]]:
    columns: dict[str, list[float]] = {}
    for case, by_name in ratios.items():
        for name, ratio in by_name.items() if ("Conv" in case) == convolutional else ():
            columns.setdefault(name, []).append(ratio)
    return columns


def chart(groups: dict[str, dict[str, list[float]]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((8, 4.6), layout="constrained")
    axes, names = figure.subplots(), list(groups["Dense"])
    for offset, marker, (label, columns) in zip((-0.15, 0.15), "os", groups.items(), strict=True):
        points = [(ratio, names.index(name) + offset) for name in columns for ratio in columns[name]]
        axes.scatter(*zip(*points, strict=True), s=22, alpha=0.7, marker=marker, label=label)
    ticks = [0.5, 1, 2, 3, 5, 10, 30, 100]
    axes.set(xscale="log", xlabel="Stock Keras's time over ours; a dot is a model at a random shape")
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.set_yticks(range(len(names)), names)
    axes.axvline(1, color="black", linewidth=1)
    axes.grid(axis="x", alpha=0.3)
    axes.invert_yaxis()
    axes.legend(loc="center right")
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep")
    parser.add_argument("indices", nargs="*", type=int, metavar="CASE", help="positions in cases.KINDS")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--chart", type=Path, help="an image file to draw every ratio in")
    arguments = parser.parse_args()
    found = measure(arguments.seed, arguments.indices)
    groups = {"Dense": by_interface(found, False), "Convolutional": by_interface(found, True)}
    for title, columns in groups.items():
        rows = [[k, *(f"{f(r):.2f}x" for f in (min, geometric_mean, max))] for k, r in columns.items()]
        print_table(f"{title} layers", ["Interface", "Lowest", "Geometric mean", "Highest"], rows)
    if arguments.chart:
        chart(groups, arguments.chart)
