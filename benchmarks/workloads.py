"""The jobs that the cost benchmarks watch."""

import itertools
import random

import torch
from torch import nn


def _mlp(device):
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    return model, [torch.randn(32, 64, device=device)]


def _transformer(device):
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    model = nn.Sequential(nn.Embedding(1000, 64), nn.TransformerEncoder(layer, 2), nn.Linear(64, 10))
    lengths = random.Random(0).sample(range(8, 64), 20)
    return model, [torch.zeros(4, length, dtype=torch.long, device=device) for length in lengths]


def _resnet50(device):
    from torchvision.models import resnet50

    return resnet50(), [torch.randn((2, 3, 64, 64) if device == "cpu" else (32, 3, 224, 224), device=device)]


def _gpt2(device):
    from transformers import GPT2Config, GPT2Model

    model = GPT2Model(GPT2Config(use_cache=False, return_dict=False))
    return model, [torch.zeros(1, 16, dtype=torch.long, device=device)]


WORKLOADS = {"mlp": _mlp, "transformer": _transformer, "resnet50": _resnet50, "gpt2": _gpt2}


class Job:
    def __init__(self, workload, device):
        torch.manual_seed(0)
        model, batches = WORKLOADS[workload](device)
        self.model, self.batches = model.to(device), itertools.cycle(batches)
        self.shapes = len(batches)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-6)

    def loss(self):
        output = self.model(next(self.batches))
        return (output[0] if type(output) is tuple else output).mean()

    def step(self):
        self.optimizer.zero_grad()
        self.loss().backward()
        self.optimizer.step()
