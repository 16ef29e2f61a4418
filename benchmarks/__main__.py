"""Run the suites and print one table, in Markdown."""

import os
import platform
from importlib import import_module
from importlib.metadata import version
from itertools import groupby
from statistics import geometric_mean

import click
from threadpoolctl import threadpool_info

from benchmarks.harness import Row, matrix_product_rate

SUITES = (
    "matrix",
    "differences",
    "spectrum",
    "everyday",
    "stability",
    "pruning",
    "laplace",
    "startup",
    "scaling",
    "many_rows",
)


def seconds(value: float) -> str:
    return f"{value * 1e3:.3g} ms" if value < 0.9995 else f"{value:.3g} s"


def line(row: Row) -> str:
    peers = ", ".join(f"{name} {seconds(time)}" for name, time in row.peers.items())
    ratio = "" if row.ratio is None else f"{row.ratio:.1f}"
    error = "" if row.error is None else f"{row.error:.0e}"
    return f"| {row.case} | {seconds(row.ours)} | {peers} | {ratio} | {error} | {row.note} |"


@click.command()
@click.argument("suites", nargs=-1, type=click.Choice(SUITES))
def main(suites):
    """Time hesscli beside its peers, checking each result against theirs."""
    blas = next(library for library in threadpool_info() if library["user_api"] == "blas")
    packages = ", ".join(f"{name} {version(name)}" for name in ("numpy", "jax", "torch"))
    print(f"{platform.machine()}, {os.cpu_count()} cores; {packages}")
    print(f"{blas['internal_api']} kernel {blas.get('architecture')}: {matrix_product_rate():.0f} GFLOP/s")

    summary = []
    for suite in suites or SUITES:
        for work, rows in groupby(import_module(f"benchmarks.{suite}").rows(), lambda row: row.work):
            print(f"\n### {work}\n\n| Case | hesscli | Peers | Ratio | Difference | Note |\n{'|---' * 6}|")
            judged = []
            for row in rows:
                print(line(row), flush=True)
                judged += [row] if row.target and row.peers else []
            if judged:
                summary.append((work, [row.ratio for row in judged], judged[0].target))

    print(f"\n### Summary\n\n| Work | Geometric mean | Least | Target | Met |\n{'|---' * 5}|")
    for work, ratios, target in summary:
        mean = geometric_mean(ratios)
        print(
            f"| {work} | {mean:.1f} | {min(ratios):.1f} | {target:g} | {'yes' if mean >= target else 'no'} |"
        )


main()
