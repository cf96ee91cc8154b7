import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)


def fit(fold):
    model = nn.Sequential(nn.Linear(512, 1536), nn.ReLU(), nn.Linear(1536, 10))
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 50)
    for _ in range(50):
        optimizer.zero_grad()
        loss = model(torch.randn(16, 512)).square().mean()
        loss.backward()
        optimizer.step()
        schedule.step()
    return loss.item()


scores = [fit(fold) for fold in range(10)]
