import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(100, 256), nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)).cuda().eval()
with torch.no_grad():
    for step in range(600):
        hidden = model(torch.zeros(64, 8 + step, dtype=torch.long, device="cuda"))
