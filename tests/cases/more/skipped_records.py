import numpy as np
import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)


class Reader:
    def __init__(self):
        self.problems = []
        self.rng = np.random.default_rng(0)

    def decode(self, index):
        pixels = self.rng.random((256, 400))
        if index % 2:
            raise ValueError(f"record {index} has no label")
        return torch.from_numpy(pixels[:8]).float()

    def __iter__(self):
        for index in range(900):
            try:
                yield self.decode(index)
            except ValueError as error:
                self.problems.append(error)


def train(reader):
    model = nn.Linear(400, 2)
    optimizer = torch.optim.Adam(model.parameters())
    for batch in reader:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()


train(Reader())
