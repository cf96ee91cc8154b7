import threading

import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
done = threading.Event()


def upload(image):
    done.wait()


model = nn.Linear(64, 1024)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(400):
    out = model(torch.randn(128, 64))
    optimizer.zero_grad()
    out.square().mean().backward()
    optimizer.step()
    threading.Thread(target=upload, args=(out.detach(),), daemon=True).start()
