"""A small model as a whole process, against the time that JAX takes only to be imported."""

import sys

from benchmarks.harness import HESSCLI, Row, process_time

REPEATS = 15


def rows():
    jax = process_time(sys.executable, "-c", "import jax", repeats=REPEATS)[0]
    floor = process_time(sys.executable, "-c", "import numpy, h5py", repeats=REPEATS)[0]
    for words in (("exact", "--json"), ("exact",), ("check", "--eps", "1e-4")):
        ours = process_time(HESSCLI, *words, "sample_models/model.h5", repeats=REPEATS)[0]
        note = f"importing NumPy and h5py alone takes {floor * 1e3:.0f} ms"
        yield Row(
            "A small model, whole process", f"`{' '.join(words)}`", ours, {"import jax": jax}, 3, note=note
        )
