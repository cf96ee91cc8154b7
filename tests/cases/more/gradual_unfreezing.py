import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
blocks = nn.Sequential(*(nn.Sequential(nn.Linear(2048, 2048), nn.GELU()) for _ in range(12))).cuda()
blocks.requires_grad_(False)
optimizer = torch.optim.AdamW(blocks.parameters())
for epoch in range(12):
    blocks[-1 - epoch].requires_grad_(True)
    for _ in range(40):
        optimizer.zero_grad()
        blocks(torch.randn(64, 2048, device="cuda")).square().mean().backward()
        optimizer.step()
