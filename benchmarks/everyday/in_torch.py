"""The twins in torch. Run: `make FOLDER NAME`, `product FOLDER NAME` or `top FOLDER NAME ROWS`.

`top` is the script that a torch user would write: a double backward in float32 with the gradient's graph
kept, under SciPy's `eigsh`. It runs at the settings that `product` found fastest, and never imports hesscli.
"""

import json
import sys
import time
from collections import Counter
from itertools import product as combinations
from pathlib import Path

import numpy as np
import torch
from torch import nn

TOLERANCE = 1e-4  # ARPACK's, on the residual; float32 supports little less


def normalised(inputs, filters, size, stride=1, groups=1):
    """With Keras's "same" padding, which at stride 2 lies only after the image."""
    uneven = stride > 1 and size > 1
    convolution = nn.Conv2d(
        inputs, filters, size, stride, 0 if uneven else size // 2, groups=groups, bias=False
    )
    return [*([nn.ZeroPad2d((0, 1, 0, 1))] if uneven else []), convolution, nn.BatchNorm2d(filters)]


class ChannelsLast(nn.Module):
    def forward(self, x):
        return x.permute(0, 2, 3, 1)


class Residual(nn.Module):
    def __init__(self, inputs, filters):
        super().__init__()
        stride = filters // inputs
        self.body = nn.Sequential(
            *normalised(inputs, filters, 3, stride), nn.ReLU(), *normalised(filters, filters, 3)
        )
        self.skip = nn.Sequential(*(normalised(inputs, filters, 1, stride) if stride > 1 else []))

    def forward(self, x):
        return (self.body(x) + self.skip(x)).relu()


class LastState(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0][:, -1]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.attention_output = (nn.Linear(64, 64) for _ in range(4))
        self.first, self.second = nn.LayerNorm(64), nn.LayerNorm(64)
        self.wide = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 64))

    def forward(self, x):
        q, k, v = (
            part(x).unflatten(-1, (4, 16)).transpose(1, 2) for part in (self.query, self.key, self.value)
        )
        x = self.first(x + self.attention_output(((q / 4 @ k.mT).softmax(-1) @ v).transpose(1, 2).flatten(2)))
        return self.second(x + self.wide(x))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.blocks = nn.Embedding(2000, 64), nn.Sequential(Block(), Block())
        self.register_buffer("sines", torch.zeros(64, 64))

    def forward(self, x):
        return self.blocks(self.words(x) + self.sines).mean(1)


def network(name):
    pooled = [nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    match name:
        case "mlp":
            parts = [
                nn.Flatten(),
                nn.Linear(784, 512),
                nn.ReLU(),
                nn.Linear(512, 512),
                nn.ReLU(),
                nn.Linear(512, 10),
            ]
        case "convnet":
            parts = [nn.Conv2d(1, 32, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(32, 64, 3), nn.ReLU()]
            parts += [nn.MaxPool2d(2), ChannelsLast(), nn.Flatten(), nn.Linear(1600, 10)]
        case "resnet20":
            widths = (16, 16, 16, 16, 32, 32, 32, 64, 64, 64)
            parts = [
                *normalised(3, 16, 3),
                nn.ReLU(),
                *map(Residual, widths, widths[1:]),
                *pooled,
                nn.Linear(64, 10),
            ]
        case "mobilenet":
            parts, widths = [*normalised(3, 32, 3, 2), nn.ReLU6()], (32, 64, 128, 128, 256, 256, 512)
            for index, (inputs, filters) in enumerate(zip(widths, widths[1:], strict=False)):  # noqa: RUF007
                parts += [*normalised(inputs, inputs, 3, 1 + index % 2, inputs), nn.ReLU6()]
                parts += [*normalised(inputs, filters, 1), nn.ReLU6()]
            parts += [*pooled, nn.Linear(512, 10)]
        case "lstm":
            parts = [nn.Embedding(5000, 32), LastState(32, 64, batch_first=True), nn.Linear(64, 2)]
            parts[1].bias_hh_l0.requires_grad_(False).zero_()  # Keras has one bias
        case "transformer":
            parts = [Transformer(), nn.Linear(64, 4)]
    return nn.Sequential(*parts).eval()


def copy_weights(model, arrays):
    """Keras numbers the layers of a kind as they are made, and the twins make theirs in the same order."""
    made = Counter()

    def layer(kind):
        made[kind] += 1
        name = kind if made[kind] == 1 else f"{kind}_{made[kind] - 1}"
        return lambda part: torch.from_numpy(arrays[f"{name}/{part}"])

    attention = None
    for name, module in model.named_modules():
        part = name.rpartition(".")[2]
        if isinstance(module, Block):
            attention = layer("multi_head_attention")
        elif isinstance(module, nn.Linear):
            own = (
                layer("dense")
                if part.isdigit()
                else lambda array, part=part, of=attention: of(f"{part}/{array}")
            )
            module.load_state_dict(
                {"weight": own("kernel").reshape(module.in_features, -1).T, "bias": own("bias").ravel()}
            )
        elif isinstance(module, nn.Conv2d):
            own, order = (
                (layer("conv2d"), (3, 2, 0, 1))
                if module.groups == 1
                else (layer("depthwise_conv2d"), (2, 3, 0, 1))
            )
            module.load_state_dict(
                {"weight": own("kernel").permute(order)}
                | ({} if module.bias is None else {"bias": own("bias")})
            )
        elif isinstance(module, nn.BatchNorm2d | nn.LayerNorm):
            own = layer("layer_normalization" if isinstance(module, nn.LayerNorm) else "batch_normalization")
            names = {
                "weight": "gamma",
                "bias": "beta",
                "running_mean": "moving_mean",
                "running_var": "moving_variance",
            }
            module.load_state_dict(
                {key: own(names[key]) for key in module.state_dict() if key in names}, strict=False
            )
        elif isinstance(module, nn.Embedding):
            module.load_state_dict({"weight": layer("embedding")("embeddings")})
        elif isinstance(module, nn.LSTM):
            own, names = (
                layer("lstm"),
                {"weight_ih_l0": "kernel", "weight_hh_l0": "recurrent_kernel", "bias_ih_l0": "bias"},
            )
            module.load_state_dict(
                {key: own(f"lstm_cell/{part}").t() for key, part in names.items()}, strict=False
            )
        elif isinstance(module, Transformer):
            module.sines.copy_(torch.from_numpy(arrays["sines"]))


def make(folder, name):
    model, rows = network(name), dict(np.load(folder / f"{name}.npz"))
    copy_weights(model, np.load(folder / f"{name}.weights.npz"))
    if rows["x"].ndim == 4:
        rows["x"] = np.ascontiguousarray(rows["x"].transpose(0, 3, 1, 2))
    np.savez(folder / f"{name}.torch.npz", **rows)
    torch.save(model.state_dict(), folder / f"{name}.pt")
    program = torch.export.export(
        model, (torch.tensor(rows["x"][:2]),), dynamic_shapes=({0: torch.export.Dim.AUTO},)
    )
    torch.export.save(program, folder / f"{name}.pt2")
    return {}


def hessian(folder, name, batch, channels_last, mkldnn, device="cpu", count=None):
    """Return the function v -> H v, and the count of weights."""
    torch.backends.mkldnn.enabled = mkldnn
    model, rows = network(name), np.load(folder / f"{name}.torch.npz")
    model.load_state_dict(torch.load(folder / f"{name}.pt"))
    x, y, model = *(torch.tensor(rows[key][:count]).to(device) for key in "xy"), model.to(device)
    if channels_last:
        x, model = x.to(memory_format=torch.channels_last), model.to(memory_format=torch.channels_last)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    sizes = [weight.numel() for weight in weights]
    losses = (
        nn.functional.cross_entropy(model(inputs), labels, reduction="sum") / len(x)
        for inputs, labels in zip(x.split(batch), y.split(batch), strict=True)
    )
    gradients = [torch.autograd.grad(loss, weights, create_graph=True) for loss in losses]

    def times(vector):
        flat = torch.tensor(vector, dtype=torch.float32, device=device)
        parts = [part.view(weight.shape) for part, weight in zip(flat.split(sizes), weights, strict=True)]
        products = (
            torch.autograd.grad(gradient, weights, parts, retain_graph=True) for gradient in gradients
        )
        return sum(torch.cat([part.reshape(-1) for part in each]) for each in products).cpu().numpy()

    return times, sum(sizes)


def product(folder, name):
    """The least time of a product, over batch sizes, memory formats and libraries of kernels."""
    formats = (False, True) if name in ("convnet", "resnet20", "mobilenet") else (False,)
    runs = {}
    for settings in combinations((256, 64, 32), formats, (False, True) if name == "lstm" else (True,)):
        times, size = hessian(folder, name, *settings)
        direction, seconds = np.random.default_rng(0).normal(size=size).astype(np.float32), []
        while len(seconds) < 2 or (sum(seconds) < 1 and len(seconds) < 10):
            start = time.perf_counter()
            found = times(direction)
            seconds.append(time.perf_counter() - start)
        runs[settings] = min(seconds)
    best = min(runs, key=runs.get)
    np.save(folder / f"{name}.torch.npy", found)
    (folder / f"{name}.settings.json").write_text(json.dumps(best))
    return {"seconds": runs[best]}


def top(folder, name, count):
    from scipy.sparse.linalg import LinearOperator, eigsh

    times, size = hessian(
        folder, name, *json.loads((folder / f"{name}.settings.json").read_text()), count=int(count)
    )
    calls = []
    operator = LinearOperator((size, size), lambda v: calls.append(1) or times(v), dtype=np.float32)
    start = np.random.default_rng(0).normal(size=size).astype(np.float32)
    values = eigsh(operator, 5, which="LA", tol=TOLERANCE, v0=start, return_eigenvectors=False)
    return {"top": sorted(values.tolist(), reverse=True), "products": len(calls)}


if __name__ == "__main__":
    job, folder, *arguments = sys.argv[1:]
    print(json.dumps({"make": make, "product": product, "top": top}[job](Path(folder), *arguments)))
