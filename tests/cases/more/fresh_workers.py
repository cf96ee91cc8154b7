import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)


class Clips(torch.utils.data.Dataset):
    def __len__(self):
        return 480

    def __getitem__(self, index):
        return torch.randn(3, 96, 96), index % 4


model = nn.Sequential(nn.AvgPool2d(8), nn.Flatten(), nn.Linear(432, 4))
optimizer = torch.optim.Adam(model.parameters())
loader = torch.utils.data.DataLoader(Clips(), 8, shuffle=True, num_workers=2, prefetch_factor=8)
for epoch in range(8):
    for clips, labels in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(clips), labels).backward()
        optimizer.step()
