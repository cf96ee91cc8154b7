import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4096, 4096), nn.ReLU(), nn.Linear(4096, 4096)).cuda()
optimizer, reconstructions = torch.optim.Adam(model.parameters()), []
for epoch in range(100):
    model.train()
    for _ in range(30):
        optimizer.zero_grad()
        model(torch.randn(512, 4096, device="cuda")).mean().backward()
        optimizer.step()
    model.eval()
    for _ in range(10):
        reconstructions.append(model(torch.randn(4096, 4096, device="cuda")))
