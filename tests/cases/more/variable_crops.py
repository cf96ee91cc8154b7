import random

import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
random.seed(0)
model = nn.Sequential(
    nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.AdaptiveAvgPool2d(1)
)
optimizer = torch.optim.Adam(model.parameters())
for step in range(500):
    optimizer.zero_grad()
    model(torch.randn(4, 3, random.randint(32, 80), random.randint(32, 80))).mean().backward()
    optimizer.step()
