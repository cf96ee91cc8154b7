import json
import mmap
import platform
import sys
from types import SimpleNamespace

import pytest
from jobs import run, write_script

from memwatch.probes import host
from memwatch.probes.host import HostProbe
from memwatch.rules.leak import RESIDENT_LEAST_GROWTH

# In a process of its own: freed heap from other tests would blur the readings.
JOB = """
    import json, mmap, sys
    from memwatch.probes.host import HostProbe

    MIB, probe, kept, gains = 1 << 20, HostProbe(), [], {}

    def measure(name, action):
        before = probe.read()
        kept.append(action())
        gains[name] = [(after - was) / MIB for was, after in zip(before[:2], probe.read())]

    def touch(memory):
        for offset in range(0, len(memory), mmap.PAGESIZE):
            memory[offset] = 1
        return memory

    def free_all_but_the_last():
        return [b"x" * (32 * 1024 - extra % 2) for extra in range(1024)][-1]

    measure("objects", lambda: [bytes(256 - sys.getsizeof(b"")) for _ in range(32 * MIB // 264)])
    measure("large block", lambda: b"x" * (32 * MIB + len(kept)))
    measure("private mapping", lambda: touch(mmap.mmap(-1, 32 * MIB, flags=mmap.MAP_PRIVATE)))
    measure("shared mapping", lambda: touch(mmap.mmap(-1, 32 * MIB)))
    measure("reserved", lambda: mmap.mmap(-1, 32 * MIB, flags=mmap.MAP_PRIVATE))
    measure("freed heap", free_all_but_the_last)
    measure("reused heap", lambda: [b"x" * (32 * 1024 - extra % 2) for extra in range(1024)])
    data_set = mmap.mmap(-1, 32 * MIB)
    measure("paged in", lambda: touch(data_set))
    print(json.dumps(gains))
"""


@pytest.fixture(scope="module")
def gains(tmp_path_factory):
    library, version = platform.libc_ver()
    if library != "glibc" or tuple(map(int, version.split(".")[:2])) < (2, 33):
        pytest.skip("needs mallinfo2")
    return json.loads(run([sys.executable, write_script(tmp_path_factory.mktemp("job"), JOB)]).stdout)


@pytest.mark.parametrize("kind", ["objects", "large block", "private mapping", "shared mapping", "reused heap"])
def test_kept_memory_is_held(gains, kind):
    assert gains[kind][0] == pytest.approx(32, rel=0.15)


@pytest.mark.parametrize("kind", ["reserved", "freed heap", "paged in"])
def test_other_memory_is_not(gains, kind):
    assert abs(gains[kind][0]) < 4


def test_freed_heap_is_still_resident(gains):
    assert gains["freed heap"][1] > 24


@pytest.mark.parametrize(
    "library",
    [SimpleNamespace(), SimpleNamespace(mallinfo2=lambda: host._Heap())],
    ids=["no mallinfo2", "another allocator"],
)
def test_falls_back_to_resident_memory_with_a_higher_floor(tmp_path, monkeypatch, library):
    monkeypatch.setattr(host.ctypes, "PyDLL", lambda name: library)
    (tmp_path / "self").mkdir()
    (tmp_path / "self/statm").write_text("9000 500 200 10 0 4000 0\n")
    (tmp_path / "self/status").write_text("Name:\tpython\nRssShmem:\t      8 kB\n")
    probe = HostProbe(str(tmp_path))
    assert probe.rss() == 500 * mmap.PAGESIZE
    assert probe.read()[:2] == (300 * mmap.PAGESIZE + 8192, 300 * mmap.PAGESIZE)
    assert probe.least_growth == RESIDENT_LEAST_GROWTH
    probe.close()
    probe.close()
    assert probe.read() is None


def test_reads_nothing_without_proc(tmp_path):
    probe = HostProbe(str(tmp_path))
    assert (probe.rss(), probe.read()) == (None, None)
