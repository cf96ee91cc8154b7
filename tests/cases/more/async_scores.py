from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)


def decode(logits):
    return logits.softmax(-1).numpy()


def train(pool):
    model = nn.Linear(64, 800)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    pending = set()
    for _ in range(600):
        logits = model(torch.randn(64, 64))
        optimizer.zero_grad()
        logits.square().mean().backward()
        optimizer.step()
        pending.add(pool.submit(decode, logits.detach()))


with ThreadPoolExecutor(1) as pool:
    train(pool)
