"""Tracers and exporters. What they write is shipped, so it must be the same byte for byte."""

import copy
import pickle
import sys
import warnings
import zipfile
from pathlib import Path

import torch
from torch import nn

from harness.job import Net, digest
from harness.scenario import scenario


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.high, self.low = Net(), Net()

    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda x: self.high(x), lambda x: self.low(x), (x,))


def unpack(archive):
    """An archive holds a random id and times, so its members are compared."""
    with zipfile.ZipFile(archive) as members:
        members.extractall(f"{archive}.d", [name for name in members.namelist() if "serialization_id" not in name])
    Path(archive).unlink()


def show_program(program):
    print(program.graph_module.print_readable(print_output=False), program.graph_signature, program.range_constraints)
    for node in program.graph.nodes:
        print(*node.meta.get("nn_module_stack", {}).values(), node.meta.get("stack_trace"))


@scenario
def fx_symbolic_trace(job):
    traced = torch.fx.symbolic_trace(job.model)
    print(traced.code, [node.meta.get("nn_module_stack") for node in traced.graph.nodes])
    job.train(traced)
    tracer = torch.fx.Tracer()
    tracer.record_stack_traces = True
    print([node.stack_trace for node in tracer.trace(job.model).nodes])
    job.train(torch.fx.Interpreter(traced).run)


@scenario
def make_fx(job):
    from torch.fx.experimental.proxy_tensor import make_fx

    def gradients(parameters, x):
        return torch.autograd.grad(torch.func.functional_call(job.model, parameters, x).sum(), [*parameters.values()])

    for mode in ("real", "fake", "symbolic"):
        print(make_fx(gradients, tracing_mode=mode)(dict(job.model.named_parameters()), job.batch()).code)
    job.train()


@scenario
def export_not_strict(job):
    batch = torch.export.Dim("batch", max=100)
    program = torch.export.export(job.model, (job.batch(),), dynamic_shapes=({0: batch},), strict=False)
    show_program(program)
    job.train(program.module())


@scenario
def export_strict(job):
    program = torch.export.export(job.model, (job.batch(),), strict=True)
    show_program(program)
    torch.export.save(program, "model.pt2")
    print(sorted(zipfile.ZipFile("model.pt2").namelist()), b"memwatch/" in Path("model.pt2").read_bytes())
    Path("model.pt2").unlink()
    job.train()


@scenario
def export_of_cond(job):
    model, x = Gate(), job.batch()
    print(digest(model(x), torch.compile(model, fullgraph=True, backend="eager")(x)))
    print(torch.export.export(model, (x,)).graph_module.code)


@scenario(needs=("onnx",))
def onnx_by_tracing(job):
    warnings.simplefilter("ignore", DeprecationWarning)
    job.model(x := job.batch())
    torch.onnx.export(job.model.features, (x,), "features.onnx", dynamo=False)
    torch.onnx.export(job.model, (x,), "model.onnx", dynamo=False, dynamic_axes={"x": [0]}, input_names=["x"])
    job.train()


@scenario(needs=("onnx", "onnxscript", "onnxscript.function_libs.torch_lib.ops"))
def onnx_by_dynamo(job):
    job.model(x := job.batch())
    torch.onnx.export(job.model.eval(), (x,), dynamo=True, verbose=False).save("model.onnx")
    job.train()


@scenario(needs=("torch.jit:trace",))
def jit_trace(job):
    job.model(x := job.batch())
    traced = torch.jit.trace(job.model, x)
    print(traced.inlined_graph, torch.jit.trace(lambda x: torch.conv2d(x, torch.ones(1, 3, 1, 1)), job.batch()).code)
    traced.save("traced.pt")
    job.train(torch.jit.load("traced.pt"))
    unpack("traced.pt")
    job.train()


@scenario(needs=("torch.jit:script",))
def jit_script(job):
    scripted = torch.jit.script(job.model)
    job.train(scripted)
    print(scripted.code, torch.jit.freeze(torch.jit.script(copy.deepcopy(job.model).eval())).code)
    scripted.save("scripted.pt")
    unpack("scripted.pt")


@scenario
def torch_package(job):
    job.train()
    with torch.package.PackageExporter("package.pt") as package:
        package.extern("**")
        package.save_pickle("model", "model.pkl", job.model)
    print(digest(torch.package.PackageImporter("package.pt").load_pickle("model", "model.pkl")(job.batch())))
    unpack("package.pt")


@scenario
def checkpoints_and_copies(job):
    optimizer = torch.optim.Adam(job.model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    job.optimizer, sgd = optimizer, job.optimizer
    job.train()
    scheduler.step()
    job.optimizer = sgd
    torch.save([job.model, optimizer.state_dict(), scheduler.state_dict(), job.model(job.batch())], "all.pt")
    unpack("all.pt")
    for thing in (job.model, optimizer, job.model.head.weight):
        print(sorted(vars(thing)), sorted(vars(copy.deepcopy(thing))), b"memwatch" in pickle.dumps(thing))
    print(digest(copy.deepcopy(job.model)(job.batch())))


@scenario(needs=("cloudpickle",))
def sending_work_elsewhere(job):
    """What Ray, Dask, joblib and submitit do. The other side may have no memwatch."""
    import cloudpickle

    class Typed(nn.Linear):
        __call__ = nn.Module.__call__

    job.train()
    things = {
        "model": job.model,
        "bound call": job.model.__call__,
        "class with the call": Typed(2, 2),
        "closure": lambda x, exit=sys.exit: exit(x),
        "compiled": torch.compile(job.model, backend="eager"),
        "traced": torch.fx.symbolic_trace(job.model),
        "step": job.optimizer.step,
        "exit": sys.exit,
        "peak reader": torch.cuda.max_memory_allocated,
        "loader": torch.utils.data.DataLoader([1, 2]),
    }
    for name, thing in things.items():
        for library in (pickle, cloudpickle):
            try:
                print(name, library.__name__, b"memwatch." in library.dumps(thing))
            except Exception as error:
                print(name, library.__name__, type(error).__name__)
