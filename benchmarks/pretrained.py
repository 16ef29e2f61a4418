"""Pretrained PyTorch models, exported as docs/pytorch.md says, against torch in float64.

    python -m benchmarks.pretrained [NAME...]

It needs torch, timm, transformers and curvlinops, 450 MB of downloads, and 8 GB of memory.
"""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

LOSS_TOLERANCE, PRODUCT_TOLERANCE, EIGENVALUE_TOLERANCE = 1e-12, 1e-10, 1e-6
CROSS_ENTROPY = "sparse_categorical_crossentropy"
OPTIONS = {
    "timm/resnet18.a1_in1k": {"loss": CROSS_ENTROPY},
    "distilbert/distilgpt2": {"loss": CROSS_ENTROPY},
    "facebook/dinov2-small": {"loss": "mse", "outputs": "pooler_output"},
}


def pretrained(name):
    """Return the module, its inputs by name, the targets, and the loss of its result and those."""
    import timm
    import torch
    import transformers
    from torch.nn.functional import cross_entropy, mse_loss

    torch.manual_seed(0)
    if name.startswith("timm"):
        inputs = {"x": torch.randn(3, 3, 32, 32)}
        return (
            timm.create_model(name.removeprefix("timm/"), pretrained=True),
            inputs,
            torch.randint(1000, (3,)),
            cross_entropy,
        )
    if name.endswith("gpt2"):
        model = transformers.AutoModelForCausalLM.from_pretrained(name, use_cache=False)
        ids = torch.randint(50257, (3, 9))
        inputs = {
            "input_ids": ids[:, :-1],
            "attention_mask": (torch.arange(8) < torch.tensor([[8], [6], [7]])).long(),
        }
        return model, inputs, ids[:, 1:], lambda out, y: cross_entropy(out.logits.transpose(1, 2), y)
    model, inputs = transformers.AutoModel.from_pretrained(name), {"pixel_values": torch.randn(3, 3, 42, 42)}
    return model, inputs, torch.randn(3, 384), lambda out, y: mse_loss(out.pooler_output, y.double())


def probe(size):
    return np.random.default_rng(0).standard_normal(size, np.float32).astype(np.float64)


def write_reference(name, folder):
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.overrides import TorchFunctionMode
    from torch.utils._pytree import tree_map

    class StaysInFloat64(TorchFunctionMode):  # DINOv2 resizes its position table in float32
        def __torch_function__(self, function, types, args=(), kwargs=None):
            args, kwargs = tree_map(
                lambda a: torch.float64 if a is torch.float32 else a, (args, kwargs or {})
            )
            return function(*args, **kwargs)

    model, inputs, y, loss_of = pretrained(name)
    example = {key: x[:2].clone() for key, x in inputs.items()}
    torch.export.save(torch.export.export(model.eval(), (), example), folder / "model.pt2")
    np.savez(folder / "rows.npz", y=y.numpy(), **{key: x.numpy() for key, x in inputs.items()})
    inputs = {key: x.double() if x.is_floating_point() else x for key, x in inputs.items()}
    weights = list(model.double().parameters())
    with StaysInFloat64(), sdpa_kernel(SDPBackend.MATH):
        loss = loss_of(model(**inputs), y)
    gradient = torch.autograd.grad(loss, weights, create_graph=True, materialize_grads=True)
    parts = torch.from_numpy(probe(sum(w.numel() for w in weights))).split([w.numel() for w in weights])
    slope = sum((g.flatten() * v).sum() for g, v in zip(gradient, parts, strict=True))
    product = torch.autograd.grad(slope, weights, materialize_grads=True)
    expected = {"loss": loss.item(), "product": torch.cat([part.flatten() for part in product]).numpy()}
    if name.startswith("timm"):
        from curvlinops import HessianLinearOperator
        from scipy.sparse.linalg import eigsh

        batches = [(inputs["x"], y)]
        operator = HessianLinearOperator(
            model,
            torch.nn.CrossEntropyLoss(),
            weights,
            batches,
            check_deterministic=False,
        )
        (expected["top"],) = eigsh(
            operator.to_scipy(),
            1,
            which="LA",
            tol=1e-5,
            ncv=8,
            v0=expected["product"],
            return_eigenvectors=False,
        )
    np.savez(folder / "expected.npz", **expected)


def compare(name, folder):
    """Print the errors, and return whether they are all small."""
    import hesscli

    start = time.process_time()
    problem = hesscli.load(folder / "model.pt2", data=folder / "rows.npz", **OPTIONS[name])
    seconds, gigabytes = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(
        f"{name}: {problem.layout.size:,} weights, loaded in {seconds:.1f} CPU seconds and {gigabytes:.2f} GB"
    )
    expected = np.load(folder / "expected.npz")
    found = {
        "loss": (hesscli.info(problem).setting.loss, LOSS_TOLERANCE),
        "product": (hesscli.hessian_operator(problem) @ probe(problem.layout.size), PRODUCT_TOLERANCE),
    }
    if "top" in expected:
        found["top"] = (
            hesscli.spectrum(problem, top=1, bottom=0, eigenvalues_only=True).to_dict()["top"][0],
            EIGENVALUE_TOLERANCE,
        )
    passed = True
    for key, (ours, tolerance) in found.items():
        theirs = expected[key]
        error = np.abs(ours - theirs).max() / np.abs(theirs).max()
        print(f"  {key}: off by {error:.0e}" + (f" from {theirs:.9g}" if theirs.ndim == 0 else ""))
        passed &= bool(error < tolerance)
    return passed


def main(words):
    if words[:1] in (
        ["reference"],
        ["compare"],
    ):  # each has a process of its own, so that its memory is its own
        return int(
            {"reference": write_reference, "compare": compare}[words[0]](words[1], Path(words[2])) is False
        )
    failed = 0
    for name in words or OPTIONS:
        with tempfile.TemporaryDirectory() as folder:
            steps = (
                [sys.executable, "-m", __spec__.name, step, name, folder] for step in ("reference", "compare")
            )
            failed += any(subprocess.run(step).returncode for step in steps)
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
