"""Peak memory beyond the data, and the time, of a whole `exact` as the rows grow."""

import numpy as np
import pyarrow.csv
import pyarrow.parquet

from benchmarks.harness import Row, measured, scratch

FEATURES = 10
ROW_BYTES = {"npz": 4 * FEATURES + 8, "csv": 8 * FEATURES + 1, "parquet": 8 * FEATURES + 1}  # once loaded


def write_files(count):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(count, FEATURES)).round(5), rng.integers(3, size=count)
    np.savez(scratch("model.npz"), W1=x[:8].T, b1=np.zeros(8), W2=x[:8, :3], b2=np.zeros(3))
    np.savez(scratch("rows.npz"), x=x.astype(np.float32), y=y)
    table = pyarrow.table({f"x{i}": x[:, i] for i in range(FEATURES)} | {"kind": np.array([*"abc"])[y]})
    pyarrow.csv.write_csv(table, scratch("rows.csv"))
    pyarrow.parquet.write_table(table, scratch("rows.parquet"))


def rows():
    model = [scratch("model.npz"), "--activations", "tanh,softmax", "--loss", "categorical_crossentropy"]
    for count in (10_000, 100_000, 1_000_000):
        write_files(count)
        for kind, row_bytes in ROW_BYTES.items():
            columns = [] if kind == "npz" else ["--target", "kind", "--standardize"]
            _, peak, seconds = measured("exact", *model, "--data", scratch(f"rows.{kind}"), *columns)
            note = f"peak {(peak - count * row_bytes) / 1e6:.0f} MB beyond the data"
            yield Row("Many rows, whole process", f"10-8-3, {count:,} rows of {kind}", seconds, note=note)
