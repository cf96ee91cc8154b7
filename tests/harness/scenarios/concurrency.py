"""Threads, forks and loader workers."""

import asyncio
import collections
import itertools
import multiprocessing
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from harness.job import IMAGE, Net, digest
from harness.scenario import scenario


class Augmented(torch.utils.data.Dataset):
    def __init__(self):
        self.model = Net()

    def __len__(self):
        return 16

    @torch.no_grad()
    def __getitem__(self, index):
        image = torch.randn(IMAGE)
        return image + self.model(image[None]).sum()


@scenario
def models_on_threads(job):
    @torch.no_grad()
    def serve(size):
        return digest(served(job.batch(size)))

    served = Net()
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(3) as pool:
        answers = pool.map(serve, range(7, 47))
        job.train()
        print(digest(*answers))


@scenario
def training_moves_between_threads(job):
    async def train():
        await asyncio.to_thread(job.train)
        job.step()

    thread = threading.Thread(target=job.train)
    thread.start()
    thread.join()
    asyncio.run(train())
    print([each.name for each in threading.enumerate() if not each.daemon])


@scenario
def forks(job):
    for leave in (os._exit, sys.exit):  # the second runs the exit handlers that the child has inherited
        job.step()
        job.model(job.batch())
        sys.stdout.flush()
        if os.fork() == 0:
            job.train()
            print("child", digest(*job.model.parameters()), flush=True)
            leave(7)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    try:
        os.wait()
    except ChildProcessError:
        print("no other children")


@scenario
def loader_workers(job):
    options = {"num_workers": 1, "multiprocessing_context": "fork", "worker_init_fn": lambda number: None}
    for persistent in (False, True):
        loader = torch.utils.data.DataLoader(Augmented(), 4, shuffle=True, persistent_workers=persistent, **options)
        for batch in loader:
            job.step(lambda _, batch=batch: job.model(batch))
        print(loader.worker_init_fn.__name__, loader.collate_fn.__name__, sorted(vars(loader)))
    print(len(multiprocessing.active_children()))


@scenario
def error_in_a_loader_worker(job):
    try:
        list(torch.utils.data.DataLoader([0], num_workers=1, collate_fn=divmod, multiprocessing_context="fork"))
    except TypeError as error:
        print(error)


@scenario
def what_a_subprocess_inherits(job):
    job.train()
    program = "ls /proc/self/fd; grep -E '^Sig(Blk|Ign)' /proc/self/status"
    print(subprocess.run(program, shell=True, close_fds=False, capture_output=True, text=True))


@scenario
def containers_that_another_thread_changes(job):
    def churn():
        for number in itertools.takewhile(lambda _: not done.is_set(), itertools.count()):
            job.by_number[number] = torch.ones(1)
            job.by_number.pop(number - 50, None)
            job.latest.append(number)
            job.unsent.extend(b"1")  # refused while anything has a view of it
            job.unsent.pop()

    job.by_number, job.latest, job.unsent, done = {}, collections.deque(maxlen=50), bytearray(), threading.Event()
    sys.setswitchinterval(1e-4)
    (thread := threading.Thread(target=churn)).start()
    job.train()
    done.set()
    thread.join()
