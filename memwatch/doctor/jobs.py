"""The doctor's jobs: `python jobs.py NAME FACTS_FILE`. Each is ordinary PyTorch, and writes down what torch told it."""

import gc
import json
import os
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

gc.disable()  # until the imports are over, which saves a third of a job's time

import torch  # noqa: E402
from torch import nn  # noqa: E402

MIB = 1 << 20
MOST_BYTES = 512 * MIB  # others may be using the GPU
STEPS = 8
PATIENCE_SECONDS = 10

Facts = dict[str, Any]


class Trainer:
    """A small model, the same in every run."""

    def __init__(self, device: str, convolves: bool = False) -> None:
        if device == "cuda":
            torch.cuda.set_per_process_memory_fraction(MOST_BYTES / torch.cuda.get_device_properties(0).total_memory)
        torch.manual_seed(0)
        torch.backends.cudnn.deterministic = True
        first = [nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 3, padding=1)] if convolves else []
        self.model = nn.Sequential(*first, nn.Flatten(), nn.Linear(2048, 64), nn.ReLU(), nn.Linear(64, 1)).to(device)
        self.call: Callable[[torch.Tensor], torch.Tensor] = self.model
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.001)
        self.batch = torch.randn(16, 8, 16, 16).to(device)

    def step(self) -> torch.Tensor:
        self.optimizer.zero_grad()
        loss = self.call(self.batch).square().mean()
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def train(self, steps: int = STEPS) -> list[float]:
        return [self.step().item() for _ in range(steps)]


def machine() -> Facts:
    """Makes no context, so it takes no memory from the GPU."""
    cudnn = torch.backends.cudnn.version() if torch.backends.cudnn.is_available() else None
    facts: Facts = {"torch": torch.__version__, "cuda": torch.version.cuda, "cudnn": cudnn, "gpu": None}
    if torch.cuda.is_available():
        gpu = torch.cuda.get_device_properties(0)
        options = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "")
        facts |= {"gpu": gpu.name, "gpus": torch.cuda.device_count(), "total_bytes": gpu.total_memory}
        facts["allocator"] = torch.cuda.get_allocator_backend()
        facts["expandable_segments"] = bool(re.search(r"expandable_segments\s*:\s*True", options))
        facts |= _ask_driver(f"GPU-{gpu.uuid}")
    return facts


def _ask_driver(uuid: str) -> Facts:
    try:
        import pynvml

        pynvml.nvmlInit()
        free = pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(uuid)).free
        return {"free_bytes": free, "driver": os.fsdecode(pynvml.nvmlSystemGetDriverVersion())}
    except Exception:  # the check of NVML says more
        return {}


def steps() -> Facts:
    trainer = Trainer("cpu")
    return {"steps": len(trainer.train()), "inputs": list(trainer.batch.shape)}


def peaks() -> Facts:
    trainer = Trainer("cuda")
    trainer.train(2)
    with trainer.model.register_forward_hook(lambda *_: _briefly_allocate(96 * MIB)):
        trainer.train(1)
    trainer.train(2)
    highest = torch.cuda.max_memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    trainer.train(2)
    return {"peak": highest, "peak_after_reset": torch.cuda.max_memory_allocated()}


def cudnn() -> Facts:
    Trainer("cuda", convolves=True).train()
    return {}


def nvml() -> Facts:
    trainer, deadline = Trainer("cuda"), time.monotonic() + PATIENCE_SECONDS
    trainer.train()
    while time.monotonic() < deadline:  # the driver is asked in the background
        if all(device["free_bytes"] is not None for process in _watched() for device in process["devices"]):
            break
        trainer.train()
        time.sleep(0.05)
    return {}


def oom() -> Facts:
    """Only torch's observer can show this failure, since it is caught, and outside the model."""
    trainer, requested = Trainer("cuda"), 2 * MOST_BYTES
    trainer.train(3)
    loss = trainer.model(trainer.batch).sum()
    try:
        _briefly_allocate(requested)
    except torch.OutOfMemoryError:
        del loss
        trainer.train(3)
        return {"requested": requested}
    return {"requested": None}


def graph_capture() -> Facts:
    trainer, side, graph = Trainer("cuda", convolves=True), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        trainer.train(2)
    torch.cuda.current_stream().wait_stream(side)
    trainer.optimizer.zero_grad()
    with torch.cuda.graph(graph):
        loss = trainer.step()
        time.sleep(1)  # a call to CUDA from another thread meanwhile would spoil the capture
    losses = []
    for _ in range(STEPS):
        graph.replay()
        losses.append(loss.item())
    return {"losses": losses + trainer.train(2), "peak": torch.cuda.max_memory_allocated(), "computes": _computes()}


def reduce_overhead() -> Facts:
    replays: list[None] = []
    replay = torch.cuda.CUDAGraph.replay

    def count_and_replay(graph: torch.cuda.CUDAGraph) -> None:
        replays.append(None)
        replay(graph)

    torch.cuda.CUDAGraph.replay = count_and_replay  # type: ignore[method-assign, assignment]
    trainer = Trainer("cuda")
    trainer.call = torch.compile(trainer.model, mode="reduce-overhead", fullgraph=True)
    losses = trainer.train(1)
    with torch.compiler.set_stance("fail_on_recompile"):
        losses += trainer.train()
    return {"losses": losses, "replays": len(replays), "computes": _computes()}


def _briefly_allocate(size: int) -> None:
    torch.empty(size, dtype=torch.uint8, device="cuda")


def _computes() -> bool:
    """A simulator's kernels do nothing."""
    return torch.full((4,), 3.0, device="cuda").sum().item() == 12


def _watched() -> list[Any]:
    memwatch = sys.modules.get("memwatch")
    return memwatch.report()["processes"] if memwatch else []


if __name__ == "__main__":
    if sys.argv[1] != "machine":
        import torch._dynamo  # which any optimizer imports: slow, and better done before it is our turn on the GPU
    gc.freeze()
    gc.enable()
    sys.stdin.readline()
    Path(sys.argv[2]).write_text(json.dumps(globals()[sys.argv[1]]()))
