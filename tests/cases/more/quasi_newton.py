import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(2, 300), nn.Tanh(), nn.Linear(300, 300), nn.Tanh(), nn.Linear(300, 1))
optimizer = torch.optim.LBFGS(
    model.parameters(), lr=0.05, max_iter=1, history_size=150, tolerance_change=0, tolerance_grad=0
)
points = torch.rand(256, 2)


def closure():
    optimizer.zero_grad()
    loss = (model(points) - (9 * points).sin().prod(1, True)).square().mean()
    loss.backward()
    return loss


for _ in range(420):
    optimizer.step(closure)
