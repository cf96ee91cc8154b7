import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
policy = nn.Sequential(nn.Linear(4096, 64), nn.Tanh(), nn.Linear(64, 4))
optimizer = torch.optim.Adam(policy.parameters())
for update in range(24):
    rollout = []
    for _ in range(256):
        seen = torch.randn(16, 4096)
        with torch.no_grad():
            rollout.append((seen, policy(seen).argmax(-1)))
    for start in range(0, 256, 16):
        seen, acted = map(torch.cat, zip(*rollout[start : start + 16]))
        optimizer.zero_grad()
        nn.functional.cross_entropy(policy(seen), acted).backward()
        optimizer.step()
