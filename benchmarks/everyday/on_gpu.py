"""One float32 product on a GPU, beside torch there. It needs CuPy, and a build of torch for CUDA.

Run: python -m benchmarks.everyday.on_gpu FOLDER, after `make` of `in_keras.py` and `in_torch.py`.
"""

import json
import os
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch

import hesscli
from benchmarks.everyday import CONVOLUTIONAL, TITLES, TOP_FIVE, in_torch
from benchmarks.harness import agreement, best_time, process_time


def main(folder):
    print(f"{os.cpu_count()} cores")
    print(f"| On {torch.cuda.get_device_name()} | CPU | GPU | torch | Difference |\n{'|---' * 5}|")
    for name, title in TITLES.items():
        operator = partial(hesscli.hessian_operator, folder / f"{name}.keras", data=folder / f"{name}.npz")
        double = operator()
        direction = np.random.default_rng(0).normal(size=double.shape[0]).astype(np.float32)
        (on_cpu, _), (on_gpu, found) = (
            best_time(partial(operator(precision="float32", device=device).matvec, direction), 5)
            for device in ("cpu", "cuda")
        )
        error = agreement(found, double @ direction, 1e-5)
        formats = (False, True) if name in CONVOLUTIONAL else (False,)
        # cuDNN's LSTM has no second derivative.
        with torch.backends.cudnn.flags(enabled=name != "lstm", benchmark=True):
            peers = (in_torch.hessian(folder, name, 256, last, True, "cuda")[0] for last in formats)
            theirs = min(best_time(partial(times, direction), 5)[0] for times in peers)
        cells = " | ".join(f"{seconds * 1e3:.1f} ms" for seconds in (on_cpu, on_gpu, theirs))
        print(f"| {title} | {cells} | {error:.0e} |", flush=True)
    words = (sys.executable, "-m", "hesscli", *TOP_FIVE, folder / "resnet20.keras", "--json")
    (on_cpu, expected), (on_gpu, found) = (
        process_time(*words, "--data", folder / "resnet20.npz", "--device", device, repeats=1)
        for device in ("cpu", "cuda")
    )
    error = agreement(json.loads(found)["top"], json.loads(expected)["top"], 1e-8)
    print(f"| Top five of ResNet-20, whole process | {on_cpu:.1f} s | {on_gpu:.1f} s | | {error:.0e} |")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
