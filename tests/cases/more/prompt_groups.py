import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
backbone = nn.Linear(512, 512).cuda()
optimizer = torch.optim.Adam(backbone.parameters())
for step in range(400):
    prompt = torch.zeros(64, 512, device="cuda", requires_grad=True)
    optimizer.add_param_group({"params": [prompt]})
    optimizer.zero_grad()
    backbone(torch.randn(64, 512, device="cuda") + prompt).square().mean().backward()
    optimizer.step()
