import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
model = nn.Sequential(
    nn.Conv2d(3, 24, 3, padding=1), nn.ReLU(), nn.Conv2d(24, 24, 3, padding=1), nn.ReLU(), nn.Conv2d(24, 3, 1)
)
optimizer = torch.optim.Adam(model.parameters())
for step in range(1, 361):
    model.train()
    optimizer.zero_grad()
    model(torch.randn(4, 3, 32, 32)).square().mean().backward()
    optimizer.step()
    if step % 120 == 0:
        model.eval()
        model(torch.randn(1, 3, 720, 960)).mean().item()
