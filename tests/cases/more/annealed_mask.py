import functools

import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)


@functools.lru_cache(maxsize=None)
def distance_bias(size, temperature):
    places = torch.arange(size, dtype=torch.float32)
    return -(places[:, None] - places[None]).abs() / temperature


class Smoother(nn.Module):
    def __init__(self):
        super().__init__()
        self.value = nn.Linear(16, 16)

    def forward(self, x, temperature):
        bias = distance_bias(x.size(1), temperature)
        return bias.softmax(-1) @ self.value(x)


def fit(steps):
    model = Smoother()
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(steps):
        x = torch.randn(2, 200, 16)
        loss = (model(x, 10 * 0.999**step) - x).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


fit(600)
