"""The same job with and without memwatch must print the same."""

import pytest
from jobs import needs_cudasim, run, watch, write_script

OBSERVANT_JOB = """
import copy, gc, hashlib, io, os, pickle, random, resource, signal, sys, tracemalloc, weakref
import numpy as np, torch
from torch import nn

def digest(data):
    return hashlib.sha256(data).hexdigest()[:16]

class Nosy:
    def __repr__(self): print("repr called"); return ""
    def __len__(self): print("len called"); return 0
    def __getattr__(self, name): print("getattr called", name); raise AttributeError(name)
    @property
    def __class__(self): print("class called"); return Nosy

class Noise(torch.utils.data.Dataset):
    scale = nn.Linear(1, 1)
    def __len__(self): return 1200
    def __getitem__(self, i):
        with torch.no_grad():
            return torch.randn(1, 16, 16) + 0 * self.scale(torch.ones(1))

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(1, 64, 3), nn.Dropout(), nn.Conv2d(64, 1, 1))
    def forward(self, x, extra=None):
        return self.layers(x)

torch.manual_seed(0); random.seed(0); np.random.seed(0)
model, kept, nosy = Net(), [], Nosy()
optimizer = torch.optim.Adam(model.parameters())
gc.disable()  # so that a cycle of ours would keep what it holds
for step, batch in enumerate(torch.utils.data.DataLoader(Noise(), 4, shuffle=True, num_workers=1)):
    batch = batch.repeat(200, 1, 1, 1) if step % 100 == 50 else batch
    loss = model(batch, nosy).square().mean()
    optimizer.zero_grad(); loss.backward(); optimizer.step()
    kept.append(torch.ones(100_000))
    high = resource.getrusage(0).ru_maxrss
    assert step == 0 or high >= highest
    highest = high

print("weights", digest(b"".join(p.detach().numpy().tobytes() for p in model.parameters())))
print("random", torch.rand(1), random.random(), np.random.rand())
saved = io.BytesIO(); torch.save(model, saved)
print("pickle", len(saved.getvalue()), b"memwatch" in saved.getvalue() + pickle.dumps(optimizer), sorted(vars(model)))
print("script", [trace(copy.deepcopy(model.layers)).code for trace in (torch.jit.script, torch.fx.symbolic_trace)])
print("handlers", [repr(signal.getsignal(n)).split(" at ")[0] for n in signal.valid_signals()], sys.excepthook)
print("collector", gc.isenabled(), gc.get_threshold(), gc.callbacks, gc.get_freeze_count(), tracemalloc.is_tracing())
print("cuda", torch.cuda.is_initialized())
if (child := os.fork()) == 0:
    model(torch.ones(1, 1, 8, 8)); os._exit(7)
print("fork", os.waitstatus_to_exitcode(os.wait()[1]))
references = [weakref.ref(x) for x in (model, model.layers[0], batch, kept[0], kept[-1])]
del model, batch, kept, loss
print("alive", [reference() is not None for reference in references])
sys.exit(5)
"""

COMPILING_JOB = """
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter

def layer(number):
    class Broken(nn.Linear):
        pass
    scope = {"torch": torch, "F": nn.functional}
    body = f"x = F.linear(x, self.weight) + {number}; torch._dynamo.graph_break(); return x.sin()"
    exec(f"def forward(self, x): {body}", scope)
    Broken.forward = scope["forward"]
    return Broken(4, 4)

class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*map(layer, range(10)))
    def forward(self, x):
        return self.layers(x)

def whole_step(model, optimizer, x):
    model(x).sum().backward()
    optimizer.step()

torch.manual_seed(0)
plain = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
for name in ("module", "in place", "fullgraph", "whole step"):
    counter, model = CompileCounter(), Stack() if name == "module" else nn.Sequential(nn.Linear(4, 4), nn.ReLU())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    forward, step = model, whole_step
    if name == "module":
        forward = torch.compile(model, backend=counter)
    elif name == "in place":
        model.compile(backend=counter)
    elif name == "fullgraph":
        forward = torch.compile(lambda x: model(x) * 2, backend=counter, fullgraph=True)
    else:
        step = torch.compile(whole_step, backend=counter)
    for _ in range(10):
        step(forward, optimizer, torch.ones(2, 4))
    print(name, counter.frame_count, counter.op_count, next(model.parameters()).sum().item())
recompiles = sum(count - 1 for count in torch._dynamo.convert_frame.FRAME_COMPILE_COUNTER.values())
print(dict(torch._dynamo.utils.counters["stats"]), recompiles)
print(torch.export.export(plain, (torch.ones(2, 4),)).graph_module.code)
"""

PEAK_READING_JOB = """
import torch
from torch import nn

model = nn.Sequential(nn.Conv2d(3, 64, 3), nn.ReLU(), nn.Conv2d(64, 3, 3)).to("cuda:1")
optimizer = torch.optim.Adam(model.parameters())
for step in range(60):
    model(torch.ones(64 if step % 20 == 7 else 1 + step % 5, 3, 128, 128, device="cuda:1")).sum().backward()
    if step == 27:
        torch.cuda.reset_peak_memory_stats(1)
    optimizer.step()
    if step == 50:
        torch.accelerator.reset_peak_memory_stats(1)
    if step == 30:
        torch.cuda.empty_cache()
    print(dict(torch.cuda.memory_stats(1)), dict(torch.accelerator.memory_stats(1)))
print([torch._C._cuda_hasPrimaryContext(index) for index in range(3)])
"""


def compare(folder, source, **options):
    bare = run(["python", write_script(folder, source)], check=False, **options)
    (process,), watched = watch(folder, source, check=False, **options)
    assert bare.stdout, bare.stderr
    assert watched.stdout.splitlines() == bare.stdout.splitlines()
    assert watched.returncode == bare.returncode, watched.stderr
    assert process["degraded"] == []
    return process, watched


def test_a_job_is_the_same_even_while_it_is_diagnosed(tmp_path):
    process, watched = compare(tmp_path, OBSERVANT_JOB)
    assert (watched.returncode, process["status"], process["steps"]) == (5, "failed", 300)
    causes = {alert["kind"]: alert["holder"] or alert["cause"] for alert in process["alerts"]}
    assert causes["leak"] == "kept" and causes["spike"]
    assert watched.stderr.count("memwatch: leak on host") == watched.stderr.count("memwatch: input 800x1x16x16") == 1


def test_a_traced_spike_leaves_no_tensor_in_the_training_function(tmp_path):
    source = """
        import gc, weakref, torch
        def train():
            model, references = torch.nn.Linear(4, 4), []
            for step in range(9):
                batch = torch.ones(10_000 if step == 4 else 2, 4)
                references.append(weakref.ref(batch))
                model(batch)
            print([reference() is not None for reference in references])
        gc.disable()
        train()
    """
    assert compare(tmp_path, source)[1].stdout.count("True") == 1


def test_compile_counts_are_the_same(tmp_path):
    process, watched = compare(tmp_path, COMPILING_JOB)
    assert watched.returncode == 0 and process["steps"] >= 20


@needs_cudasim
def test_the_job_keeps_its_cuda_peaks_and_we_keep_ours(tmp_path):
    process, watched = compare(tmp_path, PEAK_READING_JOB, sim=["--gpus", 3])
    assert watched.returncode == 0
    assert [device["name"] for device in process["devices"]] == ["cuda:1"]
    activation = 64 * 64 * 126 * 126 * 4
    assert process["shapes"][0]["peak_bytes"] == pytest.approx(3 * activation, rel=0.1)


def test_importing_memwatch_and_its_service_does_not_import_torch():
    modules = "memwatch, memwatch.cli.main, memwatch.service.serve, memwatch.views.page, memwatch.rules.leak"
    assert run(["python", "-c", f"import sys, {modules}; print('torch' in sys.modules)"]).stdout == "False\n"
