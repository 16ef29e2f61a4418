"""Peak memory beyond the data, and CPU time, of a whole command as the rows grow.

python -m benchmarks.many_rows [COMMAND]
"""

import os
import subprocess
import sys
import tempfile
from multiprocessing import get_context
from pathlib import Path

COUNTS = (10_000, 100_000, 1_000_000, 3_000_000)
FEATURES = 10
ROW_BYTES = {"npz": 4 * FEATURES + 8, "csv": 8 * FEATURES + 1, "parquet": 8 * FEATURES + 1}  # once loaded
MEBIBYTE = 2**20


def write_files(folder: Path, count: int) -> None:
    """In a process of its own, since a child's peak memory starts from its parent's."""
    import numpy as np
    import pyarrow.csv
    import pyarrow.parquet

    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(count, FEATURES)).round(5), rng.integers(3, size=count)
    np.savez(folder / "model.npz", W1=x[:8].T, b1=np.zeros(8), W2=x[:8, :3], b2=np.zeros(3))
    np.savez(folder / "rows.npz", x=x.astype(np.float32), y=y)
    table = pyarrow.table({f"x{i}": x[:, i] for i in range(FEATURES)} | {"kind": np.array([*"abc"])[y]})
    pyarrow.csv.write_csv(table, folder / "rows.csv")
    pyarrow.parquet.write_table(table, folder / "rows.parquet")


def measure(command: str, folder: Path, kind: str) -> tuple[float, float]:
    """The peak in bytes, and the CPU seconds."""
    words = [command, "model.npz", "--activations", "tanh,softmax", "--loss", "categorical_crossentropy"]
    words += ["--data", f"rows.{kind}", *([] if kind == "npz" else ["--target", "kind", "--standardize"])]
    child = subprocess.Popen([sys.executable, "-m", "hesscli", *words], cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"hesscli {' '.join(words)} failed")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024), usage.ru_utime + usage.ru_stime


def main(command: str = "exact") -> None:
    print(f"{'file':8}{'rows':>11}{'data MiB':>10}{'beyond MiB':>12}{'CPU s':>8}")
    for count in COUNTS:
        with tempfile.TemporaryDirectory() as folder:
            writer = get_context("spawn").Process(target=write_files, args=(Path(folder), count))
            writer.start()
            writer.join()
            for kind, row_bytes in ROW_BYTES.items():
                peak, seconds = measure(command, Path(folder), kind)
                data = count * row_bytes / MEBIBYTE
                print(f"{kind:8}{count:11,}{data:10.0f}{peak / MEBIBYTE - data:12.0f}{seconds:8.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
