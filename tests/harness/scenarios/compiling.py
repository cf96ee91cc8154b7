"""torch.compile must build the same graphs, as often, for the same reasons."""

import torch
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch._dynamo.utils import counters

from harness.scenario import scenario


def show_compilations(counter):
    recompiled = sum(count - 1 for count in torch._dynamo.convert_frame.FRAME_COMPILE_COUNTER.values())
    print("graphs", counter.frame_count, "operators", counter.op_count, "recompiled", recompiled)
    print(dict(counters["stats"]), "breaks", sum(counters["graph_break"].values()))


def layer_with_a_break(number):
    """Each has code of its own, since Dynamo's limit of recompilations is per code object."""
    scope = {"torch": torch}
    exec(f"def forward(self, x): x = x * self.weight[0] + {number}; torch._dynamo.graph_break(); return x.sin()", scope)
    return type("Broken", (nn.Linear,), {"forward": scope["forward"]})(2, 2)


@scenario
def compiled_module(job):
    job.train(torch.compile(job.model, backend=(counter := CompileCounter())))
    show_compilations(counter)
    print(dict(counters["frames"]))


@scenario
def compiled_in_place_with_hooks(job):
    job.model.head.register_forward_hook(lambda module, args, output: output * 2)
    job.model.register_forward_pre_hook(lambda module, args: args[0] + 1)
    job.model.compile(backend=(counter := CompileCounter()), dynamic=True)
    job.train()
    show_compilations(counter)


@scenario
def compiled_function_around_the_model(job):
    counter = CompileCounter()
    forward = torch.compile(lambda x: job.model(x) * 2, backend=counter, fullgraph=True)
    job.step(forward, size=7)
    job.step(forward, size=9)  # from here on the batch's size is dynamic
    with torch.compiler.set_stance("fail_on_recompile"):
        job.train(forward)
    show_compilations(counter)


@scenario
def graph_breaks_in_many_layers(job):
    layers = torch.compile(nn.Sequential(*map(layer_with_a_break, range(10))), backend=(counter := CompileCounter()))
    job.train(lambda x: layers(job.model(x)[:2]))
    show_compilations(counter)
    print(dict(counters["frames"]))


@scenario
def compiled_whole_step(job):
    @torch.compile(backend=(counter := CompileCounter()))
    def step(x):
        job.model(x).sum().backward()
        job.optimizer.step()

    x = job.batch()
    for _ in range(3):
        step(x)
    job.train()
    step(x)
    show_compilations(counter)


@scenario
def compiled_with_ahead_of_time_autograd(job):
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.aot_autograd import make_boxed_func

    def show(graph, inputs):
        print(graph.code)
        return make_boxed_func(graph.forward)

    forward = torch.compile(job.model, backend=aot_autograd(fw_compiler=show))
    job.step(forward, size=9)
    job.step(forward, size=9)
    job.train()
