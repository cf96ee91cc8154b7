"""The job that `memwatch demo` watches. It has two faults: a leak, and one batch that is far too long."""

import time

import torch
from torch import nn


class Classifier(nn.Module):
    """Its attention grows with the square of a batch's length."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(1000, 64)
        self.head = nn.Linear(64, 2)

    def forward(self, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        words = self.embed(tokens)
        attention = (words @ words.transpose(1, 2) / 8).softmax(-1)
        return self.head((attention @ words).mean(1)), words


class Trainer:
    """Keeps something of every step."""

    def __init__(self) -> None:
        self.model = Classifier()
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.history: list[torch.Tensor] = []

    def step(self, tokens: torch.Tensor) -> None:
        scores, words = self.model(tokens)
        loss = nn.functional.cross_entropy(scores, tokens[:, 0] % 2)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.history.append(words.detach())


if __name__ == "__main__":
    torch.set_num_threads(1)
    trainer = Trainer()
    for step in range(1, 601):
        length = 900 if step % 200 == 60 else 48 + 8 * (step % 5)
        trainer.step(torch.randint(1000, (16, length)))
        time.sleep(0.02)  # slow enough to watch
