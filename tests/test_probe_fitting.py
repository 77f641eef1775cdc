"""Probes that are fitted together equal ordinary networks that are trained one by one."""

from itertools import pairwise

import pytest
import torch
from torch import nn

from patchlens_plugins.learned.probe_fitting import descend
from support import close


def trained_alone(x, target, hidden, epochs, batch):
    generator, layers = torch.Generator().manual_seed(0), []
    for inputs, outputs in pairwise((x.shape[-1], *hidden, 1)):
        start = (torch.rand(inputs + 1, outputs, generator=generator) * 2 - 1) / inputs**0.5
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
        layers[-2].load_state_dict({"weight": start[:-1].T, "bias": start[-1]})
    network = nn.Sequential(*layers[:-1])
    optimizer = torch.optim.Adam(network.parameters(), 1e-3)
    for _ in range(epochs):
        for rows in torch.randperm(len(x), generator=generator).split(batch):
            optimizer.zero_grad()
            nn.functional.mse_loss(network(x[rows])[:, 0], target[rows]).backward()
            optimizer.step()
    return network(x)[:, 0].detach()


@pytest.mark.parametrize("width, hidden", [(8, ()), (8, (16, 4)), (600, (64, 8))])
def test_each_probe_and_labelling_equals_its_own_network(width, hidden):
    generator = torch.Generator().manual_seed(1)
    x, targets = torch.randn(3, 100, width, generator=generator), torch.randn(2, 100, generator=generator)
    fitted = descend(x, targets, x[:, :5], classes=0, hidden=hidden, epochs=2, rate=1e-3, batch=64, seed=0)
    for labelling, target in enumerate(targets):
        for probe, features in enumerate(x):
            close(fitted.on_train[labelling, probe], trained_alone(features, target, hidden, 2, 64), 1e-3)
