import itertools

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

torch.set_num_threads(1)
torch.manual_seed(0)


class Crops(Dataset):
    def __len__(self):
        return 1_000_000

    def __getitem__(self, index):
        return torch.rand(3, 32, 32), index % 10


class Loop:
    def __init__(self):
        self.stream = itertools.cycle(DataLoader(Crops(), batch_size=16))
        self.model = nn.Sequential(nn.Flatten(), nn.Linear(3072, 10))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)

    def step(self):
        images, labels = next(self.stream)
        self.optimizer.zero_grad()
        nn.functional.cross_entropy(self.model(images), labels).backward()
        self.optimizer.step()


loop = Loop()
for _ in range(600):
    loop.step()
