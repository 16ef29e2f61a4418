"""How the exact matrix's time and memory grow, and how near it comes to the machine's matrix-product rate."""

from itertools import combinations, pairwise

from benchmarks import cases
from benchmarks.harness import Row, matrix_product_rate, measured
from benchmarks.matrix import hessian_time


def operations(sizes, rows):
    """Of the block products: a packed quarter on the diagonal, one term for neighbours, two for the rest."""
    layers = [(fan_in + 1, units) for fan_in, units in pairwise(sizes)]
    products = sum(i * (i + 1) * j * (j + 1) / 4 for i, j in layers)
    for (first, (i, j)), (second, (h, k)) in combinations(enumerate(layers), 2):
        products += i * j * h * k * (1 if second == first + 1 else 2)
    return 2 * rows * products


def rows():
    sizes, peak, before = (20, 40, 20, 5), matrix_product_rate(), None
    for count in (1_000, 10_000, 100_000):
        case = cases.dense(sizes, count)
        time = hessian_time(case)
        note = f"{operations(sizes, count) / time / 1e9 / peak:.0%} of the peak rate"
        yield Row(
            "Ten times the rows",
            case.title,
            time,
            note=note + (f"; {time / before:.1f} times the time" if before else ""),
        )
        before = time

    for case in (
        cases.dense((4, 64, 64, 3), 2000),
        cases.dense((64, 100, 30, 10), 2000),
        cases.cnn(20, (12, 24)),
        cases.lstm(units=30),
    ):
        report, used, _ = measured("exact", case.path)
        matrix = 8 * report["weights"] ** 2
        note = f"peak {used / 1e6:,.0f} MB of {1.5 * matrix / 1e6 + 500:,.0f} allowed"
        timings = report["timings"]
        yield Row(
            "Peak memory of `exact`",
            case.title,
            timings["hessian"],
            note=f"{note}; eigenvalues {timings['eigenvalues']:.2g} s",
        )
