import io

import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)


class Journal:
    def __init__(self):
        self.stream = io.BytesIO()

    def record(self, tensor):
        self.stream.write(tensor.numpy().tobytes())


model, journal = nn.Linear(64, 800), Journal()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(700):
    out = model(torch.randn(64, 64))
    optimizer.zero_grad()
    out.square().mean().backward()
    optimizer.step()
    journal.record(out.detach())
