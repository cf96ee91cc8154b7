import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)


class Pruner:
    def __init__(self):
        self.net = nn.Sequential(nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 4))
        self.optimizer = torch.optim.SGD(self.net.parameters(), lr=0.01)

    def protect(self, weight):
        keep = (weight.detach().abs() > 0.001).float()
        weight.register_hook(lambda gradient: gradient * keep)

    def run(self, steps):
        for _ in range(steps):
            self.protect(self.net[0].weight)
            loss = self.net(torch.randn(8, 128)).square().mean()
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()


Pruner().run(400)
