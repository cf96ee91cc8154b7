import random

import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
random.seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.front, self.rnn, self.out = nn.Conv1d(40, 64, 5, 2), nn.LSTM(64, 64, batch_first=True), nn.Linear(64, 30)

    def forward(self, x):
        return self.out(self.rnn(self.front(x).transpose(1, 2))[0])


model = Net()
optimizer = torch.optim.Adam(model.parameters())
for step in range(500):
    optimizer.zero_grad()
    model(torch.randn(8, 40, random.randint(50, 400))).mean().backward()
    optimizer.step()
