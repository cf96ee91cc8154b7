from dataclasses import dataclass

import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)


@dataclass(slots=True)
class State:
    belief: torch.Tensor
    parent: "State | None"


def search():
    model, state = nn.Linear(256, 256), None
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(500):
        belief = model(torch.randn(200, 256))
        optimizer.zero_grad()
        belief.square().mean().backward()
        optimizer.step()
        state = State(belief.detach(), state)


search()
