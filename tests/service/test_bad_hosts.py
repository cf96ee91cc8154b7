"""No alert is lost, and no job misjudged or disturbed, on bad disks and beside jobs that do unusual things."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from jobs import TESTS, run, wait_for
from recordings import NODE, an_alert
from services import Service, Webhook, rig_fixture  # noqa: F401

from memwatch.recording import reader
from memwatch.recording.lock import Holder, probe
from memwatch.recording.roots import existing_roots, writable_roots
from memwatch.service.address import published_target
from memwatch.settings import load_settings

pytestmark = pytest.mark.slow

# The real recorder with no torch. It runs each line of its input.
JOB = """
import os, signal, sys, time
from recordings import a_process, an_alert
from memwatch.agent.recorder import Recorder
from memwatch.service.address import published_target
from memwatch.settings import load_settings
process = a_process(urls=sys.argv[1:])
recorder = Recorder(load_settings(), lambda: process | {"updated_at": time.time()}, dict, {})
def record(**fields):
    process.update(fields)
    recorder.record()
for line in sys.stdin:
    exec(line)
    print("done", flush=True)
"""
NO_LOCKS = """
import errno, fcntl, os
def refuse(*_):
    raise OSError(errno.ENOLCK, "No locks available")
fcntl.lockf = os.lockf = refuse
"""


class Job:
    def __init__(self, rig, *urls, launcher=()):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        environment = os.environ | {"MEMWATCH_SERVE": "1"}
        self.process = rig.start([*launcher, sys.executable, "-c", JOB, *urls], cwd=TESTS, env=environment, **pipes)

    def do(self, line):
        print(line, file=self.process.stdin, flush=True)
        assert self.process.stdout.readline() == "done\n"
        return self

    def leave(self):
        self.process.stdin.close()
        assert self.process.wait() == 0


@pytest.fixture(autouse=True)
def fallbacks_removed(rig):
    yield
    for root in existing_roots(load_settings().dir)[1:]:
        with suppress(FileNotFoundError, ProcessLookupError):
            os.kill(json.loads((root / "nodes" / NODE / "service.json").read_text())["pid"], signal.SIGKILL)
        shutil.rmtree(root, ignore_errors=True)


def fill(small_disk):
    with pytest.raises(OSError, match="No space"):
        (small_disk / "filler").write_bytes(bytes(2 << 20))


def recorded():
    processes, errors = reader.read_what_opens(reader.find_run(load_settings().dir, None), NODE)
    assert not errors
    return [(process["status"], [alert["kind"] for alert in process["alerts"]]) for process in processes.values()]


def posted(target):
    return {alert["labels"]["kind"] for body in list(target.bodies) for alert in body}


@pytest.mark.parametrize("fault", ["unwritable", "no locks"])
def test_a_leak_and_a_kill_are_delivered_and_shown(rig, tmp_path, monkeypatch, fault):
    if fault == "unwritable":
        (tmp_path / "file").touch()
        monkeypatch.setenv("MEMWATCH_DIR", str(tmp_path / "file" / "state"))
    else:
        (tmp_path / "sitecustomize.py").write_text(NO_LOCKS)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    target = rig.serve(Webhook())
    job = Job(rig, target.url).do("record(alerts=[an_alert()]); recorder.keep_service()")
    wait_for(lambda: posted(target))
    shown = run(["memwatch", "status"], env={"TMPDIR": str(tmp_path)}).stdout
    assert "running" in shown and "token=" in shown and posted(target) == {"leak"}
    assert b'"targets":["127.0.0.1:' in published_target(load_settings())
    assert "already running" in run(["memwatch", "serve"], check=False).stderr
    job.process.kill()  # and not reaped
    wait_for(lambda: posted(target) == {"leak", "killed"})
    assert json.loads(run(["memwatch", "report", "--json"]).stdout)["processes"][0]["status"] == "killed"


def test_without_locks_one_of_many_rivals_wins(rig, tmp_path):
    source = f"""{NO_LOCKS}
import pathlib, sys
from memwatch.recording.lock import Lock
input()
try:
    print(bool(Lock(pathlib.Path(sys.argv[1]))), flush=True)
except BlockingIOError:
    print(False, flush=True)
input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    rivals = [rig.start([sys.executable, "-c", source, tmp_path / "lock"], **pipes) for _ in range(6)]
    for rival in rivals:
        print(file=rival.stdin, flush=True)
    assert sorted(rival.stdout.readline() for rival in rivals) == ["False\n"] * 5 + ["True\n"]


@pytest.mark.parametrize("fault", ["full", "read-only"])
def test_a_disk_that_fails_mid_run_loses_no_alert_and_no_clean_exit(small_disk, rig, fault):
    target = rig.serve(Webhook())
    job = Job(rig, target.url).do("record()")
    service = rig.service()
    assert service.url
    if fault == "full":
        fill(small_disk)
    else:
        subprocess.run(["mount", "--bind", "-o", "ro", small_disk, small_disk], check=True)
    job.do("record(alerts=[an_alert()])")
    wait_for(lambda: posted(target))
    assert recorded() == [("running", ["leak"])]
    job.do("record(status='finished'); recorder.close()").leave()
    service.process.terminate()
    assert (service.process.wait(), posted(target), recorded()) == (0, {"leak"}, [("finished", ["leak"])])


def test_a_recording_moves_back_when_there_is_room_again(small_disk, rig):
    fill(small_disk)
    job = Job(rig).do("record(); assert 'goes on in' in recorder.trouble")
    (small_disk / "filler").unlink()
    job.do("record(); assert recorder.trouble is None")
    assert list(reader.process_folders(small_disk / "runs/train")) == [small_disk / "runs/train/0.1"]


def test_a_clean_exit_is_known_though_nothing_can_be_written_anywhere(rig):
    job = Job(rig).do("record(); import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))")
    job.do("record(status='finished'); assert recorder.trouble; recorder.keep_service = int; recorder.close()").leave()
    assert recorded() == [("finished", [])]


@pytest.mark.parametrize("trap", ["link", "open to all"])
def test_a_fallback_folder_that_is_not_private_is_not_used(tmp_path, monkeypatch, trap):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    (fallback,) = [root for root in list(writable_roots(Path("/state")))[1:] if root.is_relative_to(tmp_path)]
    fallback.mkdir()
    assert fallback in existing_roots(Path("/state"))
    if trap == "link":
        fallback.parent.symlink_to(fallback.parent.rename(tmp_path / "elsewhere"))
    else:
        fallback.parent.chmod(0o777)
    assert fallback not in [*existing_roots(Path("/state")), *writable_roots(Path("/state"))]


def test_a_job_that_closes_its_descriptors_stays_alive_and_keeps_its_files(rig, tmp_path):
    job = Job(rig).do("record(); os.closerange(3, 256)")
    job.do(f"files = [open('{tmp_path}/out' + str(number), 'w') for number in range(5)]")
    assert recorded() == [("running", [])]
    job.do("record()")
    locked = {line.split()[5].rpartition(":")[2] for line in Path("/proc/locks").read_text().splitlines()}
    candidates = [*tmp_path.glob("out*"), tmp_path / "state/runs/train/0.1/alive.lock"]
    assert [file.name for file in candidates if str(file.stat().st_ino) in locked] == ["alive.lock"]
    job.do(f"os.closerange(8, 256); files += [open('{tmp_path}/out' + str(number), 'w') for number in range(5, 9)]")
    job.do("recorder.keep_service = int; recorder.close(); [(file.write('mine'), file.close()) for file in files]")
    assert [file.read_text() for file in tmp_path.glob("out*")] == ["mine"] * 9


def test_a_job_in_another_pid_namespace_is_judged_by_its_locks(rig, tmp_path):
    launcher = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
    if subprocess.run([*launcher, "true"], capture_output=True).returncode:
        pytest.skip("making a pid namespace is not permitted")
    job = Job(rig, launcher=launcher).do("from memwatch.recording.ring import Ring; ring = Ring()")
    job.do("record(ring_file=ring.path); os.closerange(3, 256)")
    folder = tmp_path / "state/runs/train/0.1"
    assert probe(folder / "alive.lock") is Holder.UNLOCKED and recorded() == [("running", [])]
    job.process.kill()
    wait_for(lambda: reader.settle(folder, NODE)["status"] == "killed")


@pytest.mark.parametrize("handler", ["lambda *_: seen.append(1)", "signal.SIG_IGN"])
def test_a_job_does_not_notice_the_service_s_launch(rig, handler):
    job = Job(rig).do(f"import threading; seen = []; signal.signal(signal.SIGCHLD, {handler})")
    job.do("reading, writing = os.pipe(); os.set_inheritable(writing, True)")
    job.do("def launch(): signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals()); recorder.keep_service()")
    job.do("record(); thread = threading.Thread(target=launch); thread.start(); thread.join()")
    service = Service()
    pid = wait_for(service.published)["pid"]
    job.do("os.close(writing); assert os.read(reading, 1) == b'' and not seen")
    assert not psutil.Process(job.process.pid).children()
    job.do("record(status='finished')")
    os.kill(pid, signal.SIGTERM)  # which it would never see with the thread's mask
    wait_for(lambda: not service.runs())


def test_a_newer_job_s_alerts_and_kill_are_delivered(rig):
    target = rig.serve(Webhook())
    unknown = an_alert("leak", "emergency", future={"a": 1}) | {"kind": "slow_step"}
    del unknown["lines"]
    job = rig.job(format=2, urls=[target.url], alerts=[unknown], future=1)
    rig.service()
    labels = wait_for(lambda: target.bodies)[0][0]["labels"]
    assert (labels["alertname"], labels["severity"]) == ("MemwatchSlowStep", "emergency")
    job.kill()
    wait_for(lambda: posted(target) == {"slow_step", "killed"})
    assert json.loads((job.folder / "process.json").read_text())["alerts"][0] == unknown
