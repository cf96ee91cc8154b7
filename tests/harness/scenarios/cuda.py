"""Jobs on a GPU, which is cudasim's unless REAL_GPU=1. Nothing here prints what other processes could change."""

import ctypes
import os
import sys
import threading
import time
from collections import Counter

import torch
from torch import nn
from torch._dynamo.utils import counters

from harness.job import Net, digest
from harness.scenario import SETTLED, scenario

MIB = 1 << 20


def allocate(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def run_out_of_memory():
    allocate(1 << 42)


def show_statistics(statistics):
    print(*(f"{name} {value}" for name, value in statistics.items() if "pool" not in name), sep="\n")


def read_peaks_around_resets(job, statistics, reset):
    for size in (64, 8, 32):
        allocate(size * MIB)
        job.train()
        show_statistics(statistics())
        reset()
        job.step()
        show_statistics(statistics())
        torch.cuda.empty_cache()


@scenario
def cuda_peaks(job):
    read_peaks_around_resets(job, torch.cuda.memory_stats, torch.cuda.reset_peak_memory_stats)
    torch.cuda.reset_accumulated_memory_stats()
    job.train()
    print(torch.cuda.memory_summary(), torch.cuda.memory_stats(), digest(torch.cuda.get_rng_state()))


@scenario(needs=("torch.accelerator:memory_stats",))
def accelerator_peaks(job):
    read_peaks_around_resets(job, torch.accelerator.memory_stats, torch.accelerator.reset_peak_memory_stats)


@scenario
def peaks_while_a_thread_serves(job):
    @torch.no_grad()
    def serve():
        while not done:
            job.model(job.batch(5))

    done, lost = False, 0
    sys.setswitchinterval(1e-5)
    (thread := threading.Thread(target=serve, daemon=True)).start()
    for _ in range(1500):
        torch.cuda.reset_peak_memory_stats()
        allocate(512 * MIB)
        lost += torch.cuda.memory_stats_as_nested_dict()["allocated_bytes"]["all"]["peak"] < 512 * MIB
    done = True
    thread.join()
    print("peaks lost:", lost)


@scenario
def compiled_step_reads_its_peak(job):
    @torch.compile(backend="eager")
    def forward(x):
        return job.model(x), torch.cuda.max_memory_allocated()

    for size in range(1, 5):
        allocate(size * 64 * MIB)
        job.step(lambda x: (result := forward(x), print(result[1]))[0][0], size=7)
    print(dict(counters["frames"]))


@scenario
def failed_allocation_in_a_compiled_model(job):
    @torch.compile(backend="eager", dynamic=True)
    def forward(x):
        torch._dynamo.graph_break()
        return job.model(x) if len(x) < 99 else x.new_empty(x.sum().int().clamp(1, 1).item() + 1 << 40)

    job.step(forward)
    try:
        forward(job.batch(99))
    except torch.OutOfMemoryError:
        print(dict(counters["frames"]))


@scenario
def survived_failed_allocation(job):
    """The job's own history may be huge, so nothing must read it for an error that is caught."""

    def counting_snapshot(*args, **kwargs):
        entries.extend((snapshot := take_snapshot(*args, **kwargs))["device_traces"][0])
        return snapshot

    def fall_back(module, args):
        try:
            run_out_of_memory()
        except torch.OutOfMemoryError as error:
            print(type(error), error.__context__)

    entries, take_snapshot = [], torch._C._cuda_memorySnapshot
    torch._C._cuda_memorySnapshot = counting_snapshot
    torch._C._cuda_attach_out_of_memory_observer(lambda *_: print("the job's observer"))
    torch.cuda.memory._record_memory_history()
    with job.model.head.register_forward_pre_hook(fall_back):
        job.train()
    job.train()
    print("entries read:", len(entries), "failures:", torch.cuda.memory_stats()["num_ooms"])


@scenario(exit_status=1, status="oom", goes_on=False)
def fatal_failed_allocation(job):
    job.model.head.register_forward_pre_hook(lambda *_: run_out_of_memory())
    try:
        job.step()
    except torch.OutOfMemoryError as error:
        sys.exit(type(error).__name__)


@scenario
def memory_history(job):
    torch.cuda.memory._record_memory_history(stacks="python")
    job.train()
    for entry in torch.cuda.memory._snapshot()["device_traces"][0]:
        print(entry["action"], entry["size"], [frame["name"] for frame in entry["frames"]])
    torch.cuda.memory._record_memory_history(None)


@scenario(needs=("torch.cuda:use_mem_pool",), situations=(SETTLED,))
def pool_whose_allocator_calls_python(job):
    """As vLLM's sleep mode does. Another thread that reads the allocator meanwhile takes two locks in reverse order."""

    @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)
    def malloc(size, device, stream):
        time.sleep(0.025)
        runtime.cudaMalloc(ctypes.byref(address := ctypes.c_void_p()), ctypes.c_size_t(size))
        return address.value

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)
    def free(address, size, device, stream):
        runtime.cudaFree(ctypes.c_void_p(address))

    runtime = ctypes.CDLL(None)
    allocator = torch._C._cuda_customAllocator(*(ctypes.cast(each, ctypes.c_void_p).value for each in (malloc, free)))
    job.held = malloc, free, allocator, (pool := torch.cuda.MemPool(allocator))
    with torch.cuda.use_mem_pool(pool):
        print(len([allocate(12 * MIB) for _ in range(100)]))


@scenario
def graph_capture(job):
    x, graph, side = job.batch(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    model = Net().cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        model(x).sum().backward()
        print(torch.cuda.current_stream() == side)
    torch.cuda.current_stream().wait_stream(side)
    optimizer.zero_grad()
    with torch.cuda.graph(graph):
        model(x).sum().backward()
        optimizer.step()
    for _ in range(3):
        graph.replay()
        job.train()
    print(digest(*model.parameters()), torch.cuda.max_memory_allocated())


@scenario
def no_synchronisation(job):
    torch.cuda.set_sync_debug_mode("error")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        job.train()
    torch.cuda.set_sync_debug_mode("default")
    print(sorted(Counter(event.name for event in profile.events()).items()))


@scenario
def mixed_precision_under_a_memory_cap(job):
    torch.cuda.set_per_process_memory_fraction(0.5)
    scaler = torch.amp.GradScaler()
    for _ in range(3):
        with torch.autocast("cuda"):
            loss = job.model(job.batch().cpu().pin_memory().cuda(non_blocking=True)).square().mean()
        scaler.scale(loss).backward()
        scaler.step(job.optimizer)
        scaler.update()
    job.train()
    print(scaler.get_scale(), torch.cuda.get_per_process_memory_fraction(), torch.cuda.max_memory_allocated())


@scenario(gpus=2)
def model_on_two_devices(job):
    def as_in_torch_2_7(index):
        """Up to torch 2.9 this leaves the device current, and cudasim cannot run those."""
        torch._C._cuda_setDevice(index)
        return read_fraction(index)

    read_fraction, torch._C._cuda_getMemoryFraction = torch._C._cuda_getMemoryFraction, as_in_torch_2_7
    second = nn.Linear(2, 2).to("cuda:1")
    for _ in range(4):
        job.step(lambda x: second(job.model(x).to("cuda:1")))
        print(torch.cuda.current_device(), torch.cuda.max_memory_allocated(1))
    print([torch._C._cuda_hasPrimaryContext(index) for index in range(torch.cuda.device_count())])


@scenario(gpus=2)
def data_parallel(job):
    torch.cuda.nccl.is_available = lambda tensors: False  # cudasim has no NCCL
    replicas = [job.model, Net().to("cuda:1")]
    for _ in range(3):
        job.step(lambda x: nn.parallel.gather(nn.parallel.parallel_apply(replicas, nn.parallel.scatter(x, [0, 1])), 0))
    torch._C._cuda_clearCublasWorkspaces()  # one for each handle, and how many there are depends on the threads' timing
    print(torch.cuda.current_device(), torch.cuda.memory_allocated(0), torch.cuda.memory_allocated(1))


@scenario(device="cpu")
def gpu_left_for_the_children(job):
    job.train()
    print(torch.cuda.is_initialized(), flush=True)
    if os.fork() == 0:
        print(allocate(1).device, flush=True)
        os._exit(0)
    print(os.wait()[1])


@scenario(simulated=True)
def search_for_the_fastest_engine(job):
    """A real search goes by the clock, and does not repeat itself."""
    torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = False, True
    for size in (9, 9, 50, 9):
        job.step(size=size)
        show_statistics(torch.cuda.memory_stats())
