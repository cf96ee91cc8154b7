import collections

import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)


def make_tracker():
    trajectories = collections.defaultdict(list)

    def track(ids, margins):
        for sample, row in zip(ids.tolist(), margins.tolist()):
            trajectories[sample].append(row)

    return track


def main():
    model, track = nn.Linear(20, 100), make_tracker()
    optimizer = torch.optim.Adam(model.parameters())
    data = torch.randn(1024, 20)
    for _ in range(25):
        for ids in torch.randperm(1024).split(32):
            logits = model(data[ids])
            optimizer.zero_grad()
            nn.functional.cross_entropy(logits, ids % 100).backward()
            optimizer.step()
            track(ids, logits)


main()
