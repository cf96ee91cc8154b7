import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)


def main():
    model = nn.Sequential(nn.Linear(4096, 8192), nn.ReLU(), nn.Linear(8192, 4096)).cuda().eval()
    outputs = []
    for step in range(2000):
        outputs.append(model(torch.randn(20000, 4096, device="cuda")))


main()
