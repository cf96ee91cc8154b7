import random

import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
random.seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(3, 16)

    def forward(self, points):
        near = (points[:, None] - points[None]).square().sum(-1).topk(4, largest=False).indices
        return self.mix(points)[near].mean(1)


model = Net()
optimizer = torch.optim.Adam(model.parameters())
for step in range(400):
    optimizer.zero_grad()
    model(torch.randn(3000 if step in (150, 290) else random.randint(100, 400), 3)).mean().backward()
    optimizer.step()
