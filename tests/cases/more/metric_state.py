import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)


class Ranking(nn.Module):
    def __init__(self):
        super().__init__()
        self.state = {"scores": [], "targets": []}

    def forward(self, scores, targets):
        self.state["scores"].append(scores.detach())
        self.state["targets"].append(targets)


model, metrics = nn.Linear(128, 1000).cuda(), nn.ModuleDict({"auc": Ranking()})
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(500):
    rows = 64 + step * 37 % 129
    targets = torch.zeros(rows, dtype=torch.long, device="cuda")
    scores = model(torch.randn(rows, 128, device="cuda"))
    optimizer.zero_grad()
    nn.functional.cross_entropy(scores, targets).backward()
    optimizer.step()
    metrics["auc"](scores, targets)
