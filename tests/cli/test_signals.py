"""`memwatch run` as a job's parent: real signals, terminals and PID namespaces."""

import fcntl
import os
import pty
import signal
import struct
import subprocess
import sys
import termios
import time
from contextlib import ExitStack, suppress

import psutil
import pytest
from jobs import run, wait_for, write_script

pytestmark = pytest.mark.slow

# Sent to the wrapper alone after the signal under test. Signals are passed on in order, so any copy comes before it.
LAST = signal.SIGRTMAX - 1
STOPS = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
CATCHABLE = sorted(signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP} - {*range(signal.SIGRTMIN + 2, 65)})
COUNTER = """
import os, signal, sys
heeded = signal.valid_signals() - {{{defaults}}}
signal.pthread_sigmask(signal.SIG_BLOCK, heeded)
signal.alarm(120)
{prelude}
log = open("signals", "a", buffering=1)
print(os.getpid(), file=log)
while (info := signal.sigwaitinfo(heeded)).si_signo != signal.SIGALRM or info.si_code <= 0:
    print(info.si_signo, file=log)
"""
NAMESPACE = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
needs_namespaces = pytest.mark.skipif(
    subprocess.run(["sh", "-c", " ".join([*NAMESPACE, "true"])], capture_output=True).returncode != 0,
    reason="needs the right to make a PID namespace",
)


class Counter:
    """A job that writes down each signal that it gets."""

    def __init__(self, folder, stack):
        self.folder, self._stack = folder, stack

    def write(self, prelude="", defaults=()):
        source = COUNTER.format(prelude=prelude, defaults=", ".join(map(str, map(int, (*defaults, signal.SIGKILL)))))
        write_script(self.folder, source, "counter.py")
        return ["memwatch", "run", "python", str(self.folder / "counter.py")]

    def start(self, before=(), prelude="", defaults=(), **options):
        command = [*before, *self.write(prelude, defaults)]
        self.process = self.launch(command, **({"preexec_fn": os.setpgrp} | options))
        return self.find()

    def launch(self, command, **options):
        process = self._stack.enter_context(subprocess.Popen(command, cwd=self.folder, **options))
        self._stack.callback(process.kill)
        return process

    def find(self):
        wait_for(self._lines)
        top = psutil.Process(self.process.pid)
        (self.witness,) = wait_for(lambda: [each for each in top.children(True) if each.name() == "witness"])
        self.wrapper = self.witness.parent()
        (self.job,) = (each for each in self.wrapper.children() if each.name().startswith("python"))
        self._stack.callback(lambda: self.wrapper.is_running() and self.wrapper.kill())
        return self

    def _lines(self):
        with suppress(FileNotFoundError):
            return list(map(int, (self.folder / "signals").read_text().split()))
        return []

    def wait_for(self, count):
        deadline = time.monotonic() + 60
        while len(self._lines()) <= count:
            assert time.monotonic() < deadline, self._lines()[1:]
            time.sleep(0.01)

    def total(self):
        before = self._lines().count(LAST)
        self.wrapper.send_signal(LAST)
        wait_for(lambda: self._lines().count(LAST) > before)
        return [number for number in self._lines()[1:] if number != LAST]

    def wait_until_stopped(self, stopped=True):
        wait_for(lambda: all((each.status() == "stopped") == stopped for each in (self.job, self.wrapper)))


@pytest.fixture
def counter(tmp_path):
    with ExitStack() as stack:
        yield Counter(tmp_path, stack)


def one_by_one(*processes):
    return lambda number: [each.send_signal(number) for each in processes]


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == "zombie"
    return True


@pytest.mark.parametrize("way", ["pid", "group", "wrapper first", "wrapper last"])
def test_every_signal_arrives_once(counter, way):
    job = counter.start()
    send = {
        "pid": job.wrapper.send_signal,
        "group": lambda number: os.killpg(job.wrapper.pid, number),
        "wrapper first": one_by_one(job.wrapper, job.job, job.witness),
        "wrapper last": one_by_one(job.witness, job.job, job.wrapper),
    }[way]
    sent = []
    # The kernel drops a pending SIGCONT for a stop, and the reverse.
    for batch in ([number for number in CATCHABLE if number not in STOPS], STOPS):
        for number in batch:
            send(number)
        sent += batch
        job.wait_for(len(sent))
        assert sorted(job.total()) == sorted(sent)


def test_the_same_signal_by_turns_to_the_group_and_to_the_wrapper(counter):
    job, number = counter.start(), signal.SIGRTMIN  # which is queued, so no copy can hide in another
    for _ in range(20):
        os.killpg(job.wrapper.pid, number)
        job.wrapper.send_signal(number)
    job.wait_for(40)
    assert job.total() == [number] * 40


def test_a_burst_to_the_group_gains_no_copy(counter):
    job = counter.start()
    for count in range(1, 31):
        os.killpg(job.wrapper.pid, signal.SIGUSR1)
        job.wait_for(count)
    assert job.total() == [signal.SIGUSR1] * 30


def test_timeout_signals_both_the_wrapper_and_the_group(counter):
    job = counter.start(before=["timeout", "--signal=USR1", "100"])
    job.process.send_signal(signal.SIGALRM)  # its time is up
    job.wait_for(2)
    assert sorted(job.total()) == [signal.SIGUSR1, signal.SIGCONT]


@pytest.mark.parametrize("pattern", [["memwatch"], ["python"], ["-f", "memwatch run"], ["-f", "counter.py"]])
def test_pkill_by_either_name(counter, pattern):
    job = counter.start()
    run(["pkill", "-USR1", "--pgroup", job.wrapper.pid, *pattern])
    job.wait_for(1)
    assert job.total() == [signal.SIGUSR1]


def test_a_job_that_makes_its_own_group_still_gets_its_old_group_s_signals(counter):
    job = counter.start(prelude="os.setpgrp()")
    wait_for(lambda: os.getpgid(job.witness.pid) != job.wrapper.pid)
    os.killpg(job.wrapper.pid, signal.SIGTERM)
    job.wait_for(1)
    assert job.total() == [signal.SIGTERM]


def test_a_signal_from_the_job_to_its_parent_does_not_come_back(counter):
    parent = ["sh", "-c", 'trap "touch told" USR1; "$@" & wait; wait', "sh"]
    job = counter.start(before=parent, prelude="os.kill(os.getppid(), signal.SIGUSR1)")
    wait_for((job.folder / "told").exists)
    assert job.total() == []


def test_under_nohup_a_job_that_asks_for_sighup_gets_it(counter):
    job = counter.start(before=["nohup"])
    job.wrapper.send_signal(signal.SIGHUP)
    assert job.total() == [signal.SIGHUP]


def test_sigkill_of_the_wrapper_leaves_nobody(counter):
    job = counter.start()
    job.wrapper.kill()
    wait_for(lambda: has_ended(job.job) and has_ended(job.witness))


def test_the_job_outlives_the_witness_and_is_still_signalled(counter):
    job = counter.start()
    job.witness.kill()
    job.wrapper.terminate()
    assert job.total() == [signal.SIGTERM]


@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGTSTP])
@pytest.mark.parametrize("whom", ["wrapper", "job", "all"])
def test_the_wrapper_and_the_job_stop_and_go_on_together(counter, whom, number):
    job = counter.start(defaults=STOPS)
    send = one_by_one(job.witness, job.job, job.wrapper) if whom == "all" else getattr(job, whom).send_signal
    send(number)
    job.wait_until_stopped()
    send(signal.SIGCONT)
    job.wait_until_stopped(False)
    job.wait_for(1)
    assert job.total() == [signal.SIGCONT]


def test_a_stopped_job_that_is_killed_does_not_leave_a_stopped_wrapper(counter):
    job = counter.start()
    job.job.suspend()
    job.wait_until_stopped()
    job.job.kill()
    assert job.process.wait(60) == -signal.SIGKILL


class Terminal:
    """A pseudo-terminal whose session leader is the command."""

    def __init__(self, counter, command):
        self.master, slave = pty.openpty()
        os.set_blocking(self.master, False)
        self._shown = b""

        def take_terminal():
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
            for number in (signal.SIGINT, signal.SIGQUIT, *STOPS):
                signal.signal(number, signal.SIG_DFL)

        streams = dict.fromkeys(("stdin", "stdout", "stderr"), slave)
        counter.process = counter.launch(command, start_new_session=True, preexec_fn=take_terminal, **streams)
        os.close(slave)

    def type(self, text):
        os.write(self.master, text.encode())

    def shows(self, text):
        with suppress(BlockingIOError):
            self._shown += os.read(self.master, 65536)
        return text.encode() in self._shown


def test_keys_a_resize_and_a_hang_up_arrive_once(counter):
    terminal = Terminal(counter, counter.write())
    job = counter.find()
    for count, key in enumerate("\x03\x1c\x1a", 1):
        terminal.type(key)
        job.wait_for(count)
    fcntl.ioctl(terminal.master, termios.TIOCSWINSZ, struct.pack("4H", 30, 100, 0, 0))
    job.wait_for(4)
    os.close(terminal.master)
    job.wait_for(6)
    expected = [signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP, signal.SIGWINCH, signal.SIGHUP, signal.SIGCONT]
    assert sorted(job.total()) == sorted(expected)


@pytest.mark.parametrize("prelude", ["", "os.setpgrp()"])
def test_in_a_shell_the_job_reads_the_terminal_across_ctrl_z_and_fg(counter, prelude):
    source = f"import os\n{prelude}\nfor _ in range(2): print('got', input().upper())\nraise SystemExit(7)"
    write_script(counter.folder, source)
    terminal = Terminal(counter, ["env", "HISTFILE=", "bash", "--norc", "--noediting", "-i"])
    for keys, answer in [
        ("memwatch run train.py\none\n", "got ONE"),
        ("\x1a", "Stopped"),
        ("fg; echo status $?\ntwo\n", "got TWO"),
        ("", "status 7"),
    ]:
        terminal.type(keys)
        wait_for(lambda: terminal.shows(answer), 30)  # noqa: B023
    os.close(terminal.master)


@needs_namespaces
@pytest.mark.parametrize(("ending", "status"), [("kill -9 $$", 137), ("kill -SEGV $$", 139), ("exit 5", 5)])
def test_as_pid_1_statuses_are_a_shell_s(ending, status):
    done = run([*NAMESPACE, "memwatch", "run", "sh", "-c", f"ulimit -c 0; echo $PPID; {ending}"], check=False)
    assert (done.stdout, done.returncode) == ("1\n", status)


@needs_namespaces
def test_as_pid_1_it_reaps_orphans_and_passes_on_sigterm(counter):
    orphans = "os.system('for i in 1 2 3; do sleep 0.1 & done'); signal.sigtimedwait([signal.SIGCHLD], 0)"
    job = counter.start(before=NAMESPACE, prelude=orphans, defaults=[signal.SIGTERM])
    wait_for(lambda: {each.pid for each in job.wrapper.children()} == {job.job.pid, job.witness.pid})
    job.wrapper.terminate()
    assert job.process.wait(60) == 143


@pytest.mark.parametrize("disable", ["0", "1"])
def test_the_job_inherits_what_it_would_have(tmp_path, disable):
    def prepare():
        os.close(0)
        os.umask(0o027)
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGCHLD):
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])

    environment = {name: value for name, value in os.environ.items() if not name.startswith(("LC_", "LANG"))}
    options = {"env": environment | {"MEMWATCH_DISABLE": disable}, "preexec_fn": prepare, "text": True}
    ours = ("PYTHONPATH=", "_MEMWATCH_")
    with (tmp_path / "extra").open("w") as extra:
        for job in (["grep", "-E", "^(SigBlk|SigIgn|Umask)", "/proc/self/status"], ["ls", "/proc/self/fd"], ["env"]):
            plain, watched = (
                subprocess.check_output([*prefix, *job], pass_fds=[extra.fileno()], **options).splitlines()
                for prefix in ([], ["memwatch", "run"])
            )
            assert {line for line in set(plain) ^ set(watched) if not line.startswith(ours)} == set()


def test_a_pipe_closes_when_the_job_closes_it(counter):
    job = counter.start(prelude="os.write(1, b'all'); os.close(1)", stdout=subprocess.PIPE)
    assert job.process.stdout.read() == b"all" and not has_ended(job.job)


@pytest.mark.parametrize("redirection", ["2>/dev/full", "2>&-", ">&- <&- 2>&-"])
def test_a_broken_standard_error_changes_neither_the_output_nor_the_status(redirection):
    done = run(["sh", "-c", f"memwatch run {sys.executable} -c 'raise SystemExit(4)' {redirection}"], check=False)
    assert (done.returncode, done.stdout) == (4, "")
