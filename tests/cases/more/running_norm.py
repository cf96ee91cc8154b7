import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)


class RunningNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.register_buffer("power", torch.ones(width))

    def forward(self, x):
        self.power = 0.99 * self.power + 0.01 * x.clone().square().mean(0)
        return x / self.power.detach().sqrt()


class Agent:
    def __init__(self):
        self.net = nn.Sequential(nn.Linear(64, 2048), RunningNorm(2048), nn.Linear(2048, 8)).cuda()
        self.optimizer = torch.optim.AdamW(self.net.parameters())

    def learn(self, steps):
        for _ in range(steps):
            loss = self.net(torch.randn(256, 64, device="cuda")).square().mean()
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()


Agent().learn(700)
