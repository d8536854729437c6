"""A PyTorch sweep over widths and learning rates: small networks learn to tell two spirals apart.

    gpuflow run --devices all workflows/training.py

On a GPU each of these tasks takes a worker process, and with `--devices` gpuflow adds processes as they queue.
"""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import dask
import numpy as np
import torch

from gpuflow import array_module

WIDTHS = (32, 48, 96, 192)
LEARNING_RATES = (0.005, 0.01, 0.02)
POINTS = 512


def spirals(generator: torch.Generator, device: str) -> tuple[torch.Tensor, torch.Tensor]:
    label = torch.arange(POINTS) % 2
    radius = 0.3 + 1.7 * torch.rand(POINTS, generator=generator)
    angle = math.pi * (radius + label) + 0.1 * torch.randn(POINTS, generator=generator)
    return torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1).to(device), label.to(device)


def train(width: int, learning_rate: float, steps: int, seed: int) -> tuple[float, int, float]:
    """Returns the accuracy on new points, the width and the learning rate."""
    device = "cpu" if array_module() is np else "cuda"
    # PyTorch's global generator is shared by a worker's threads, so its draws would depend on the neighbours.
    generator = torch.Generator().manual_seed(seed)
    layers = [torch.nn.Linear(*sizes) for sizes in itertools.pairwise((2, width, width, 2))]
    for layer in layers:
        for parameter in layer.parameters():
            torch.nn.init.normal_(parameter, std=layer.in_features**-0.5, generator=generator)
    model = torch.nn.Sequential(layers[0], torch.nn.ReLU(), layers[1], torch.nn.ReLU(), layers[2]).to(device)
    optimiser = torch.optim.Adam(model.parameters(), learning_rate)
    points, labels = spirals(generator, device)
    for _ in range(steps):
        optimiser.zero_grad()
        torch.autograd.backward(torch.nn.functional.cross_entropy(model(points), labels))
        optimiser.step()
    points, labels = spirals(generator, device)
    return float((model(points).argmax(dim=1) == labels).float().mean()), width, learning_rate


def build(scale: float = 1.0, seed: int = 0, workdir: Path | None = None) -> list[Any]:
    steps = max(int(60 * scale), 30)
    return [dask.delayed(train)(width, rate, steps, seed) for width, rate in itertools.product(WIDTHS, LEARNING_RATES)]


def check(results: Sequence[tuple[float, int, float]]) -> str:
    accuracy, width, learning_rate = max(results)
    assert accuracy > 0.95, f"the best network is right about only {accuracy:.0%} of new points"
    return f"The best of {len(results)} networks (width {width}, rate {learning_rate}) is {accuracy:.1%} accurate."


if __name__ == "__main__":
    print(check(dask.compute(*build())))
