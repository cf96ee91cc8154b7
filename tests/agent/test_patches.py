"""What stands in for torch's and Python's own must pass for it. tests/harness has whole jobs."""

import copyreg
import os
import pickle
import signal
import sys
import threading
import traceback

import cloudpickle
import pytest
import torch
from torch import nn

import memwatch
from memwatch.descriptors import Descriptor
from memwatch.probes.host import HostProbe


def test_a_model_call_has_torchs_own_function_and_frames():
    class Failing(nn.Linear):
        def forward(self, x):
            raise KeyError

    def frames(model):
        with pytest.raises(KeyError) as raised:
            model(torch.ones(1))
        return traceback.format_tb(raised.tb)

    function, model = nn.Module.__call__, nn.Sequential(Failing(1, 1))
    with memwatch.start():
        watched, pickled = frames(model), cloudpickle.dumps(nn.Module.__call__)
        assert nn.Module.__call__ is function and memwatch.report()["processes"][0]["shapes"]
    assert os.path.dirname(memwatch.__file__) not in "".join(watched) and pickle.loads(pickled) is function
    assert sum("return self._call_impl(*args, **kwargs)" in frame for frame in watched) == 2


def test_sys_exit_pickles_and_does_not_bind_whenever_it_was_imported():
    early, reducers, builtin = sys.exit, dict(copyreg.dispatch_table), pickle.dumps([len, [].append])
    with memwatch.start():
        pickles = [dumps(each) for dumps in (pickle.dumps, cloudpickle.dumps) for each in (early, sys.exit)]
        assert pickle.dumps([len, [].append]) == builtin and repr(sys.exit) == repr(early)
        with pytest.raises(SystemExit, match="3"):
            type("App", (), {"quit": sys.exit})().quit(3)
    assert {pickle.loads(each) for each in pickles} == {early} and b"memwatch" not in b"".join(pickles)
    assert (sys.exit, copyreg.dispatch_table) == (early, reducers)


def test_our_threads_take_no_signal():
    before, others = signal.pthread_sigmask(signal.SIG_BLOCK, ()), threading.enumerate()
    with memwatch.start():
        nn.Linear(1, 1)(torch.ones(1))
        ours = [thread for thread in threading.enumerate() if thread.name in ("memwatch", "memwatch-peak")]
        ours = [thread for thread in ours if thread not in others]
        for thread in ours:
            with open(f"/proc/self/task/{thread.native_id}/status") as status:
                blocked = int(next(line for line in status if line.startswith("SigBlk")).split()[1], 16)
            assert all(blocked >> number - 1 & 1 for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGALRM))
    assert len(ours) == 2 and signal.pthread_sigmask(signal.SIG_BLOCK, ()) == before


def test_a_descriptor_that_the_job_has_reused_is_neither_trusted_nor_closed(tmp_path):
    ours, host = Descriptor(tmp_path / "ours", os.O_CREAT), HostProbe()
    with open(tmp_path / "results", "w+") as results:
        numbers = [os.dup2(results.fileno(), number) for number in (ours.number, host._statm.number)]
    assert not ours.is_ours() and host.rss() > 0
    ours.close()
    host.close()
    for number in numbers:
        os.close(number)  # it would raise if we had


def test_an_old_torch_gets_one_line_and_no_patch(monkeypatch, caplog):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.6.0+cu124"))
    monkeypatch.setattr(memwatch.agent.session, "_faults", memwatch.faults.Faults())
    for _ in range(2):
        with memwatch.start():
            nn.Linear(1, 1)(torch.ones(1))
            assert memwatch.report()["processes"] == [] and type(sys.exit) is type(len)
    assert [record.message.count("torch 2.6.0+cu124 is older than 2.7") for record in caplog.records] == [1]
