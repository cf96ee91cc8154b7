import random
from collections import deque

import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
generator = nn.Sequential(nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 3, 3, padding=1)).cuda()
critic = nn.Sequential(nn.Conv2d(3, 32, 4, 2), nn.LeakyReLU(), nn.Conv2d(32, 1, 4, 2)).cuda()
g_opt, c_opt = torch.optim.Adam(generator.parameters()), torch.optim.Adam(critic.parameters())
pool = deque(maxlen=50)
for step in range(300):
    real = torch.randn(8, 3, 128, 128, device="cuda")
    fake = generator(real)
    g_opt.zero_grad()
    critic(fake).mean().backward()
    g_opt.step()
    pool.append(fake.detach())
    c_opt.zero_grad()
    (critic(random.choice(pool)).mean() - critic(real).mean()).backward()
    c_opt.step()
