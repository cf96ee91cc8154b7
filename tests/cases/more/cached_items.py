import functools
import time

import numpy as np
import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)


class Scans(torch.utils.data.Dataset):
    def __len__(self):
        return 4800

    @functools.cache
    def load(self, index):
        return np.random.rand(112, 112).astype(np.float32)

    def __getitem__(self, index):
        return torch.from_numpy(self.load(index))


model = nn.Linear(112, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for scans in torch.utils.data.DataLoader(Scans(), 8, shuffle=True, num_workers=2):
    optimizer.zero_grad()
    model(scans).square().mean().backward()
    optimizer.step()
    time.sleep(0.005)
