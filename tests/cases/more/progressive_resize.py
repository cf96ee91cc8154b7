import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.AdaptiveAvgPool2d(1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
for side in range(32, 129, 12):
    for _ in range(36):
        optimizer.zero_grad()
        model(torch.randn(8, 3, side, side)).mean().backward()
        optimizer.step()
