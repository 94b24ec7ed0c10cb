"""Train a small convolutional KAN on scikit-learn's 8 × 8 digits, beside a CNN."""

import time

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import kan_kernels as kk

EPOCHS, BATCH = 6, 64


def network(conv, channels, activation):
    return nn.Sequential(
        conv(1, channels, 3, padding=1),
        nn.BatchNorm2d(channels),
        activation,
        conv(channels, 2 * channels, 3, stride=2, padding=1),
        nn.BatchNorm2d(2 * channels),
        activation,
        nn.Flatten(),
        nn.Linear(2 * channels * 4 * 4, 10),
    )


def train(model, images, labels):
    optimiser = torch.optim.AdamW(model.parameters(), lr=5e-3)
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(images)).split(BATCH):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
            optimiser.step()


torch.manual_seed(0)
digits = load_digits()
pixels = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 8 - 1  # the grid's range
train_x, test_x, train_y, test_y = train_test_split(
    pixels, torch.tensor(digits.target), random_state=0
)

# A KAN's edges are its nonlinearity. The CNN is wider, to have about as many parameters.
models = {
    "KAN": network(kk.FusedKANConv2d, 6, nn.Identity()),
    "CNN": network(nn.Conv2d, 16, nn.ReLU()),
}
for name, model in models.items():
    start = time.perf_counter()
    train(model, train_x, train_y)
    seconds = time.perf_counter() - start
    accuracy = (model.eval()(test_x).argmax(1) == test_y).float().mean()
    parameters = sum(parameter.numel() for parameter in model.parameters())
    print(f"{name}: {parameters} parameters, {seconds:.1f} s, test accuracy {accuracy:.1%}")
    assert accuracy > 0.96
