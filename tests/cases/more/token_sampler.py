import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.qkv, self.out = nn.Embedding(1000, 2048), nn.Linear(2048, 6144), nn.Linear(2048, 1000)

    def forward(self, tokens, cache):
        q, k, v = self.qkv(self.embed(tokens)).chunk(3, -1)
        if cache:
            k, v = torch.cat([cache[0], k], 1), torch.cat([cache[1], v], 1)
        return self.out(nn.functional.scaled_dot_product_attention(q, k, v)), (k, v)


model = Decoder().cuda().eval()
with torch.inference_mode():
    for request, new in enumerate([150, 90, 260, 120, 300, 80]):
        logits, cache = model(torch.zeros(16, 20 + 7 * request, dtype=torch.long, device="cuda"), None)
        for _ in range(new - 1):
            logits, cache = model(logits[:, -1:].argmax(-1), cache)
