import queue
import random
import threading

import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
random.seed(0)


class Uploader(threading.Thread):
    def __init__(self):
        super().__init__(daemon=True)
        self.outbox = queue.Queue()
        self.connected = threading.Event()

    def run(self):
        self.connected.wait()
        while True:
            self.outbox.get().cpu()


def train(uploader):
    model = nn.Sequential(nn.Conv2d(3, 64, 3, padding=1), nn.ReLU(), nn.Conv2d(64, 3, 3, padding=1)).cuda()
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(800):
        images = torch.rand(random.choice((8, 16, 32)), 3, 256, 256, device="cuda")
        restored = model(images)
        optimizer.zero_grad()
        (restored - images).abs().mean().backward()
        optimizer.step()
        if step % 5 == 0:
            uploader.outbox.put(restored[:4].detach().clone())


uploader = Uploader()
uploader.start()
train(uploader)
