import numpy as np
import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
frames = np.empty((2400, 4, 84, 84), np.float32)
model = nn.Sequential(nn.Flatten(), nn.Linear(4 * 84 * 84, 8))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
for step in range(700):
    frames[step * 3 : step * 3 + 3] = np.random.rand(3, 4, 84, 84)
    optimizer.zero_grad()
    model(torch.from_numpy(frames[np.random.randint(0, step * 3 + 3, 8)])).square().mean().backward()
    optimizer.step()
