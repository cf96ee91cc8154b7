import copy

import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)


class Run:
    def __init__(self):
        self.model = nn.Sequential(nn.Linear(2048, 2048), nn.ReLU(), nn.Linear(2048, 2048)).cuda()
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.candidates = {}

    def fit(self):
        for epoch in range(14):
            for _ in range(40):
                self.optimizer.zero_grad()
                self.model(torch.randn(32, 2048, device="cuda")).square().mean().backward()
                self.optimizer.step()
            self.candidates[f"epoch-{epoch}"] = copy.deepcopy(self.model.state_dict())


Run().fit()
