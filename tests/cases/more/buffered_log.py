import logging
import logging.handlers

import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
log = logging.getLogger("train")
log.setLevel(logging.DEBUG)
log.propagate = False
log.addHandler(logging.handlers.MemoryHandler(10**9, target=logging.NullHandler()))
model = nn.Linear(256, 256)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(500):
    logits = model(torch.randn(200, 256))
    optimizer.zero_grad()
    logits.square().mean().backward()
    optimizer.step()
    log.debug("step %d: %s", step, logits.detach())
