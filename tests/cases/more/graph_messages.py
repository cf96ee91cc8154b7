import random

import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
random.seed(1)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.message = nn.Linear(256, 128)

    def forward(self, batch):
        x, (source, target) = batch["x"], batch["edges"]
        messages = self.message(torch.cat([x[source], x[target]], 1)).relu()
        return torch.zeros_like(x).index_add(0, target, messages)


model = Net().cuda()
optimizer = torch.optim.Adam(model.parameters())
for step in range(400):
    edges = 900_000 if step in (170, 320) else random.randint(20_000, 60_000)
    batch = {
        "x": torch.randn(random.randint(2000, 4000), 128, device="cuda"),
        "edges": torch.zeros(2, edges, dtype=torch.long, device="cuda"),
    }
    optimizer.zero_grad()
    model(batch).mean().backward()
    optimizer.step()
