import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)


class Bank:
    def __init__(self):
        self.features = torch.empty(0, 512, device="cuda")

    def add(self, new):
        self.features = torch.cat([self.features, new.detach()])


def main():
    model, bank = nn.Linear(512, 512).cuda(), Bank()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(500):
        out = model(torch.randn(256, 512, device="cuda"))
        optimizer.zero_grad()
        out.square().mean().backward()
        optimizer.step()
        bank.add(out)


main()
