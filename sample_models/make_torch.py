"""Trains a small residual classifier on iris.csv, and exports it as iris.pt2. It needs torch.

python sample_models/make_torch.py
"""

from pathlib import Path

import numpy as np
import torch
from torch import nn

FOLDER = Path(__file__).parent
WEIGHT_DECAY = 0.01


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Linear(4, 4)
        self.block = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
        self.head = nn.Linear(4, 3)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        hidden = self.embed(x).tanh()
        return self.head(hidden + self.block(hidden))


def main() -> None:
    torch.manual_seed(0)
    cells = np.loadtxt(FOLDER / "iris.csv", str, delimiter=",", skiprows=1)
    rows, labels = cells[:, :4].astype(float), np.unique(cells[:, 4], return_inverse=True)[1]
    x, y = torch.tensor((rows - rows.mean(0)) / rows.std(0)), torch.tensor(labels)
    model = Classifier().double()
    optimizer = torch.optim.LBFGS(
        model.parameters(),
        max_iter=5000,
        tolerance_grad=1e-12,
        tolerance_change=0,
        line_search_fn="strong_wolfe",
    )

    def loss() -> torch.Tensor:
        optimizer.zero_grad()
        squares = sum(weights.square().sum() for weights in model.parameters())
        value = nn.functional.cross_entropy(model(x), y) + WEIGHT_DECAY / 2 * squares
        value.backward()
        return value

    optimizer.step(loss)
    print(f"loss {loss().item():.12g}")
    program = torch.export.export(model.eval(), (x[:2].clone(),))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds this machine's paths
    torch.export.save(program, FOLDER / "iris.pt2")


if __name__ == "__main__":
    main()
