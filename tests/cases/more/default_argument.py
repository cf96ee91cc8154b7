import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)


def smooth(value, seen=[]):
    seen.append(value)
    return torch.stack(seen[-5:]).mean(0)


model = nn.Linear(128, 384)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(500):
    out = model(torch.randn(128, 128))
    optimizer.zero_grad()
    (out - smooth(out.detach())).square().mean().backward()
    optimizer.step()
