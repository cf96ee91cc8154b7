"""What the service costs: a scrape, its memory, its idle CPU, and the time to tell of a kill. Exits 1 on a miss.

    python benchmarks/service.py [IDLE_SECONDS]

Each process is a GPU rank with full tables, a firing leak and an Alertmanager. It rewrites its snapshot every second,
the most that a job does, and before every scrape, so that the service never answers from what it has already read.
"""

import os
import resource
import sys
import tempfile
import time
from operator import truediv
from pathlib import Path
from statistics import median

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from jobs import wait_for
from recordings import NODE, a_process, an_alert
from services import Rig, Service, Webhook, client

from memwatch.recording import layout
from memwatch.recording.ring import Ring, label
from memwatch.recording.writer import Writer
from memwatch.service.address import page_link
from memwatch.service.launch import ensure_service
from memwatch.settings import load_settings
from memwatch.wording import MIB

SCRAPES, PAGE_LOADS = 15, 10
HEADINGS = "processes,series a rank,scrape CPU ms,scrape wall ms,RSS MiB,with the page,idle CPU %,kill told s"


def start_ranks(rig, count, url):
    """Returns a function that rewrites every snapshot."""
    files = {}
    for rank in range(count):
        steps = Ring()
        rig.callback(steps.remove)
        steps.add(500, time.time(), MIB, MIB, label(((16, 640),)))
        leak = an_alert(bytes_per_step=MIB, seconds_to_oom=7200.0)
        writer = Writer(load_settings().dir, a_process(rank=rank, urls=[url], alerts=[leak], ring_file=steps.path))
        rig.callback(writer.close)
        files[writer.folder / layout.PROCESS_FILE] = (writer.folder / layout.PROCESS_FILE).read_bytes()
    return lambda: [layout.write_bytes(*each) for each in files.items()]


class Bench:
    """A service, as a job starts it, and its ranks."""

    def __init__(self, rig, count):
        self._rig, self._folder = rig, str(rig.folder / str(count))
        os.environ.update(MEMWATCH_DIR=self._folder, MEMWATCH_NODE=NODE, MEMWATCH_LISTEN="127.0.0.1:0")
        self._target, service = rig.serve(Webhook()), Service()
        self.rewrite = start_ranks(rig, count, self._target.url)
        ensure_service(load_settings())
        rig.callback(service.kill)
        self.pid, self._url = wait_for(service.published)["pid"], f"{service.url}/metrics"
        self._page = page_link(load_settings())
        wait_for(lambda: self._target.bodies)
        self.scrapes, self.series = [], 0

    def clocks(self):
        """CPU seconds of all its threads, by Linux's id for another process's CPU clock, and wall seconds."""
        return time.clock_gettime((~self.pid << 3) | 2), time.perf_counter()

    def since(self, clocks):
        return [now - then for now, then in zip(self.clocks(), clocks, strict=True)]

    def scrape(self):
        self.rewrite()
        began = self.clocks()
        answer = client.get(self._url, headers={"Accept-Encoding": "gzip"})
        self.scrapes.append(self.since(began))
        self.series = answer.text.count(',rank="0"')

    def memory_mib(self):
        return psutil.Process(self.pid).memory_info().rss / MIB

    def memory_mib_with_page(self):
        for url in (self._page, f"{self._page}&run={a_process()['run']}") * PAGE_LOADS:
            client.get(url).raise_for_status()
        return self.memory_mib()

    def seconds_to_tell_a_kill(self):
        os.environ["MEMWATCH_DIR"] = self._folder
        self._rig.job(run="victim", urls=[self._target.url]).kill()
        began = self.clocks()
        wait_for(lambda: any(alert["labels"]["kind"] == "killed" for alert in self._target.bodies[-1]))
        return self.since(began)[1]


def measure(rig, idle_seconds):
    """Side by side, so that a busy machine weighs on each alike."""
    benches = {count: Bench(rig, count) for count in (1, 8, 64, 640)}
    for bench in [*benches.values()] * SCRAPES:
        bench.scrape()
    began, end = {count: bench.clocks() for count, bench in benches.items()}, time.monotonic() + idle_seconds
    while (now := time.monotonic()) < end:
        for bench in benches.values():
            bench.rewrite()
        time.sleep(max(0, now + 1 - time.monotonic()))
    idle = {count: truediv(*bench.since(began[count])) for count, bench in benches.items()}
    return {
        count: {
            "series": bench.series,
            "scrape": 1e3 * median(cpu for cpu, _ in bench.scrapes),
            "wall": 1e3 * median(wall for _, wall in bench.scrapes),
            "rss": bench.memory_mib(),
            "with page": bench.memory_mib_with_page(),
            "idle": 100 * idle[count],
            "kill": bench.seconds_to_tell_a_kill(),
        }
        for count, bench in benches.items()
    }


def main():
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with tempfile.TemporaryDirectory() as folder, Rig(Path(folder)) as rig:
        costs = measure(rig, float(sys.argv[1]) if sys.argv[1:] else 30)
    print(*(f"{heading:>14}" for heading in HEADINGS.split(",")))
    for count, cost in costs.items():
        print(*(f"{round(value, 2):14}" for value in (count, *cost.values())))
    targets = [
        ("a scrape of 64, ms", costs[64]["scrape"], 150),
        ("a scrape of 640, in scrapes of 64", costs[640]["scrape"] / costs[64]["scrape"], 10),
        ("memory with 64 and the page, MiB", costs[64]["with page"], 60),
        ("idle CPU with 64, %", costs[64]["idle"], 0.5),
        ("a kill is told, s", max(cost["kill"] for cost in costs.values()), 10),
    ]
    for name, value, most in targets:
        print(f"{name:35} {value:7.2f}  at most {most:<4} {'MISSED' * (value > most)}")
    return any(value > most for _, value, most in targets)


if __name__ == "__main__":
    sys.exit(main())
