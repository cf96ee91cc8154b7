"""Models for `explain`, and a script that measures them with torch's allocator: run it on cudasim."""

import gc
import json
import sys
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from memwatch.planning.explain import explain, explain_target
from memwatch.planning.targets import make_arguments, parse_inputs


def volume_net(order="relu, pool"):
    parts = {"relu": nn.ReLU, "in-place relu": lambda: nn.ReLU(inplace=True), "pool": lambda: nn.MaxPool3d(2)}
    layers = []
    for before, after in ((1, 16), (16, 32), (32, 64), (64, 64)):
        layers += [nn.Conv3d(before, after, 3), *(parts[name]() for name in order.split(", "))]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(64, 2))


class UNet(nn.Module):
    def __init__(self, widths=(3, 32, 64, 128)):
        super().__init__()
        pairs = list(pairwise(widths))
        self.down = nn.ModuleList(self.block(a, b) for a, b in pairs)
        self.up = nn.ModuleList(self.block(a + b, a) for a, b in pairs[:0:-1])

    @staticmethod
    def block(before, after):
        return nn.Sequential(nn.Conv2d(before, after, 3, padding=1), nn.GroupNorm(8, after), nn.SiLU(), nn.Dropout(0.1))

    def forward(self, x):
        skips = [self.down[0](x)]
        for block in self.down[1:]:
            skips.append(block(F.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for block in self.up:
            x = block(torch.cat([F.interpolate(x, scale_factor=2, mode="bilinear"), skips.pop()], 1))
        return x


def encoder():
    layer = nn.TransformerEncoderLayer(512, 8, batch_first=True)
    return nn.TransformerEncoder(layer, 4, norm=nn.RMSNorm(512), enable_nested_tensor=False)


def vision(name):
    def build():
        import torchvision

        return torchvision.models.get_model(name)

    return build


def hugging_face(name, **settings):
    def build():
        import transformers

        model = getattr(transformers, name)
        return model(model.config_class(**settings))

    return build


llama_7b = hugging_face("LlamaForCausalLM")
small_llama = hugging_face(
    "LlamaForCausalLM",
    hidden_size=1024,
    intermediate_size=2816,
    num_hidden_layers=4,
    num_attention_heads=16,
    num_key_value_heads=4,
)


class Case(NamedTuple):
    build: object
    inputs: str
    options: dict = {}  # noqa: RUF012


IMAGES = "32x3x224x224"
TEXT = "input_ids=8x512:int64"
MASK = "attention_mask=8x512:int64"
LABELLED = f"{TEXT} labels=8x512:int64"
CASES = {
    "ResNet-50": Case(vision("resnet50"), "96x3x256x256"),
    "DenseNet-121": Case(vision("densenet121"), IMAGES),
    "ConvNeXt-Tiny": Case(vision("convnext_tiny"), IMAGES),
    "MobileNetV3": Case(vision("mobilenet_v3_large"), IMAGES),
    "ViT-B/16": Case(vision("vit_b_16"), IMAGES),
    "Swin-T": Case(vision("swin_t"), IMAGES),
    "GPT-2": Case(hugging_face("GPT2LMHeadModel"), LABELLED),
    "BERT": Case(hugging_face("BertForMaskedLM"), TEXT),
    "BERT, padded": Case(hugging_face("BertForMaskedLM"), f"{TEXT} {MASK}"),
    "T5, padded": Case(hugging_face("T5ForConditionalGeneration", decoder_start_token_id=0), f"{LABELLED} {MASK}"),
    "3-D conv net": Case(volume_net, "8x1x120x256x256"),
    "U-Net": Case(UNet, "16x3x256x256"),
    "nn.TransformerEncoder": Case(encoder, "32x500x512"),
    "ResNet-50, fp16": Case(vision("resnet50"), IMAGES, {"autocast": torch.float16}),
    "GPT-2, bf16, AdamW": Case(
        hugging_face("GPT2LMHeadModel"), LABELLED, {"autocast": torch.bfloat16, "optimizer": torch.optim.AdamW}
    ),
    "Llama, bf16": Case(small_llama, "input_ids=4x1024:int64", {"autocast": torch.bfloat16}),
    "VGG-16, Adam": Case(vision("vgg16"), "4x3x224x224", {"optimizer": torch.optim.Adam}),
    "ViT-B/16, no_grad": Case(vision("vit_b_16"), IMAGES, {"no_grad": True}),
}


def measure(model, args, kwargs, autocast=None, optimizer=None, no_grad=False):
    """What torch's allocator holds after forward and at the step's peak, in a step with the optimizer's state made."""
    optimizer = optimizer and optimizer(model.parameters())
    for _ in range(2 if optimizer else 1):
        output = loss = None
        model.zero_grad()
        torch.cuda.reset_peak_memory_stats()
        with torch.set_grad_enabled(not no_grad), torch.autocast("cuda", autocast, enabled=bool(autocast)):
            output = model(*args, **kwargs)
        after_forward = torch.cuda.memory_allocated()
        if not no_grad:
            loss = (output if torch.is_tensor(output) else output[0]).sum()
            loss.backward()
        if optimizer:
            optimizer.step()
    return after_forward, torch.cuda.max_memory_allocated()


def compare(name):
    case = CASES[name]
    calls = parse_inputs(case.inputs.split())
    gc.collect()
    torch.cuda.empty_cache()
    workspaces = torch.cuda.memory_allocated()
    with torch.device("cuda"):
        model = case.build()
    args, kwargs = make_arguments(calls[0], "cuda")
    if "attention_mask" in kwargs:
        # Every test of a value reads false on cudasim, so a model there takes any batch for a padded one.
        padded = torch.ones(kwargs["attention_mask"].shape, dtype=torch.int64).tril(100)
        explained = explain(model, **kwargs | {"attention_mask": padded}, advice=False)
    else:
        explained = explain_target(case.build, calls, advice=False, **case.options)
    after_forward, peak = measure(model, args, kwargs, **case.options)
    return {
        "after_forward": [explained["after_forward_bytes"], after_forward - workspaces],
        "peak": [explained["step_peak_bytes"], peak - workspaces],
    }


if __name__ == "__main__":
    # cuBLAS's workspaces are made first, so that they can be left out.
    nn.Linear(64, 64, device="cuda")(torch.ones(64, 64, device="cuda")).sum().backward()
    print(json.dumps({name: compare(name) for name in sys.argv[1:] or CASES}))
