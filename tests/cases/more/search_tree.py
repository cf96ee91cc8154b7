import gc

import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
gc.disable()


class Rollout:
    def __init__(self, policy, states):
        self.features = policy(states)
        self.score = self.evaluate

    def evaluate(self):
        return self.features.mean().item()


@torch.no_grad()
def play(games):
    policy = nn.Sequential(nn.Linear(16, 1024), nn.Tanh()).eval()
    best = float("-inf")
    for _ in range(games):
        rollout = Rollout(policy, torch.randn(48, 16))
        best = max(best, rollout.score())
    print(best)


play(1500)
