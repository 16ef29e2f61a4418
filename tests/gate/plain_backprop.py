"""A dense network's derivatives as a user would write them: textbook formulas, in any precision."""

import numpy as np

# f(a), then f' and f'' from z = f(a). They cancel where a unit saturates.
FORMULAS = {
    "tanh": (np.tanh, lambda z: 1 - z * z, lambda z: -2 * z * (1 - z * z)),
    "sigmoid": (lambda a: 1 / (1 + np.exp(-a)), lambda z: z * (1 - z), lambda z: z * (1 - z) * (1 - 2 * z)),
    "linear": (lambda a: a, np.ones_like, np.zeros_like),
}


def derivatives(layers, x, y, dtype):
    """Return the gradient (W,) and Hessian (W, W) of cross-entropy after a softmax, or else of mse."""
    matrices = [np.vstack([kernel, bias]).astype(dtype) for kernel, bias, _ in layers]
    names = [name.replace("softmax", "linear") for *_, name in layers]
    stops = np.cumsum([matrix.size for matrix in matrices])
    tangents = np.split(np.eye(stops[-1], dtype=dtype), stops[:-1], axis=1)
    z, r_z, passed = x.astype(dtype), np.zeros((stops[-1], *x.shape), dtype), []
    for matrix, tangent, name in zip(matrices, tangents, names, strict=True):
        inputs, r_inputs = (
            np.pad(z, ((0, 0), (0, 1)), constant_values=1),
            np.pad(r_z, ((0, 0), (0, 0), (0, 1))),
        )
        r_matrix = tangent.reshape(-1, *matrix.shape)
        r_a = r_inputs @ matrix + inputs @ r_matrix
        z = FORMULAS[name][0](inputs @ matrix)
        first, second = (formula(z) for formula in FORMULAS[name][1:])
        r_z = first * r_a
        passed.append((inputs, r_inputs, matrix, r_matrix, r_a, first, second))
    if layers[-1][2] == "softmax":
        p = np.exp(z - z.max(1, keepdims=True))
        p /= p.sum(1, keepdims=True)
        d, r_d = (p - y.astype(dtype)) / len(x), p * (r_z - (p * r_z).sum(-1, keepdims=True)) / len(x)
    else:
        d, r_d = 2 * (z - y.astype(dtype)) / y.size, 2 * r_z / y.size
    gradient, rows = [], []
    for inputs, r_inputs, matrix, r_matrix, r_a, first, second in reversed(passed):
        d, r_d = first * d, first * r_d + second * r_a * d
        gradient.insert(0, (inputs.T @ d).ravel())
        rows.insert(0, (inputs.T @ r_d + r_inputs.swapaxes(1, 2) @ d).reshape(stops[-1], -1))
        d, r_d = d @ matrix[:-1].T, r_d @ matrix[:-1].T + d @ r_matrix[:, :-1].swapaxes(1, 2)
    return np.concatenate(gradient), np.hstack(rows)


def random_case(seed):
    """Return (layers, x, y, loss), with raw columns, saturated units, and near-perfect fits among them."""
    rng = np.random.default_rng(seed)
    sizes, rows = [*rng.integers(1, 6, rng.integers(1, 5)), rng.integers(2, 4)], rng.choice([10, 100, 1000])
    columns = 10 ** rng.uniform(-3, 4, sizes[0]) if rng.random() < 0.5 else np.ones(sizes[0])
    x = rng.normal(size=(rows, sizes[0])) + rng.choice([0, 0, 5])
    x = (x - x.mean(0) * (rng.random() < 0.3)) * columns
    names = [*rng.choice(list(FORMULAS), len(sizes) - 2), rng.choice(["softmax", "linear", "sigmoid"])]
    layers, z = [], x
    for units, name in zip(sizes[1:], map(str, names), strict=True):
        kernel = rng.normal(size=(z.shape[1], units)) * rng.choice([0.5, 0.5, 1, 6])
        kernel /= 1 if layers else columns[:, None]
        bias = rng.normal(size=units) * rng.choice([0.3, 0.3, 6])
        layers.append((kernel.astype(np.float32), bias.astype(np.float32), name))
        with np.errstate(over="ignore"):
            z = FORMULAS[name.replace("softmax", "linear")][0](z @ kernel + bias)
    z = z + rng.choice([1e-4, 1]) * rng.normal(size=z.shape)
    if names[-1] == "softmax":
        return layers, x, np.eye(sizes[-1])[z.argmax(1)], "categorical_crossentropy"
    return layers, x, z, "mse"
