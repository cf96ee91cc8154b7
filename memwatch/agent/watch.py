"""Wires up the parts that watch one process, and describes it."""

import os
import threading
import time
import weakref

from torch.nn import Module

from memwatch.agent import identity
from memwatch.agent.alerts import AlertBook
from memwatch.agent.chores import Chore, Chores
from memwatch.agent.close_look import CloseLook
from memwatch.agent.failures import Failures
from memwatch.agent.faults import Faults
from memwatch.agent.judge import Judge
from memwatch.agent.leaks import Leaks
from memwatch.agent.memories import Memories
from memwatch.agent.post_mortem import Examiner
from memwatch.agent.recorder import Recorder
from memwatch.agent.sampler import Sampler
from memwatch.agent.spikes import Spikes
from memwatch.agent.steps import StepFinder
from memwatch.agent.surroundings import Surroundings
from memwatch.budget import Budget
from memwatch.diagnosis.breakdown import Breakdown
from memwatch.diagnosis.shape_study import ShapeStudy
from memwatch.recording.ending import end
from memwatch.recording.model import FORMAT, Delivery, History, Process, Status
from memwatch.recording.ring import Ring
from memwatch.settings import Settings
from memwatch.torch_private import allocator

_DIAGNOSIS_SAVINGS = 3.0  # seconds, so that a young job need not wait for its first answer
_FIRST_WRITE_SECONDS, _LAST_WRITE_SECONDS = 1, 10
_RECORDED_STEPS = 16


class Watch:
    def __init__(self, settings: Settings, faults: Faults, models: dict[int, weakref.ref[Module]]) -> None:
        self.run = settings.run or identity.default_run_name(settings.node)
        self._settings, self._faults = settings, faults
        self._id, self._started_at, self._rank = os.urandom(8).hex(), time.time(), identity.find_rank()
        self._final: Process | None = None
        self._ring = Ring()
        self._memories = memories = Memories(faults)
        self._alerts = alerts = AlertBook(on_news=lambda: self._chores.wake())
        self._study = study = ShapeStudy(settings.budget, settings.diagnose)
        self._breakdown = Breakdown(models)
        budget = Budget(0.8 * settings.budget, _DIAGNOSIS_SAVINGS) if settings.diagnose else None
        leaks = Leaks(memories, alerts, self._breakdown.first_use, budget)
        self._judge = judge = Judge(memories, leaks, Spikes(memories, study, alerts, faults), alerts, faults)
        self._look = CloseLook(memories, study, self._breakdown, faults, settings.budget)
        self._examiner = Examiner(memories, self._ring, self._breakdown, study, budget, faults)
        self.failures = Failures(self._examiner, judge, study, alerts, faults)
        self.sampler = Sampler(memories, judge, self._look, self.failures, self._ring)
        self.failures.open_shape = lambda: None if self.sampler.shared else self.sampler.shape
        self.steps = StepFinder(self.sampler)
        self._surroundings = around = Surroundings(memories, judge)
        self._recorder = recorder = Recorder(settings, self.describe, self._history, self._examiner.files)
        chores = (
            Chore("reading the host's limit", around.read_host_limit, 0.0002),
            Chore("sampling by the clock", around.read_by_the_clock, 0.01),
            Chore("recording", recorder.record, 0.00015, urgent=True),
            Chore("starting the service", recorder.keep_service, 1),
            Chore("sampling workers", around.read_workers, 0.1),
            Chore("pruning old runs", recorder.prune, 1),
        )
        self._chores = Chores("memwatch", chores, faults)
        # On a thread of its own, so that a hung driver call stops nothing else.
        self._driver = Chores("memwatch-nvml", [Chore("NVML", around.read_driver, 0.01)], faults)
        memories.on_new_device = self._watch_devices

    def start(self) -> None:
        self._chores.start()

    def saw_first_step(self) -> None:
        """By now the job has set up its process group and its devices."""
        self._rank, self._surroundings.has_steps = identity.find_rank(), True
        self._examiner.training_thread = threading.get_ident()
        with self._judge.lock:
            self._memories.find_devices()
        self._recorder.is_set_up.wait(_FIRST_WRITE_SECONDS)  # or a death in step 1 would leave nothing

    def describe(self) -> Process:
        if self._final:
            return self._final.copy()
        self.failures.announce_if_stuck()
        settings, judge, memories = self._settings, self._judge, self._memories
        with judge.lock:
            judge.judge_waiting()
            now, progress = time.time(), self._ring.progress(_RECORDED_STEPS)
            return Process(
                format=FORMAT,
                id=self._id,
                run=self.run,
                launch=os.environ.get(identity.LAUNCH_VARIABLE),
                node=settings.node,
                rank=self._rank,
                attempt=1,
                pid=os.getpid(),
                started_at=self._started_at,
                updated_at=now,
                status="running",
                steps=self.steps.steps,
                evaluation_steps=self.steps.evaluations_done(),
                step_seconds=judge.leaks.step_seconds(),
                in_flight=progress.in_flight,
                recent_steps=progress.recent_steps,
                devices=[
                    device.describe(memories.traces[device.name].recent_peak(now), self._breakdown.of_device(device))
                    for device in memories.devices
                ],
                host=memories.describe_host(self._breakdown.of_host(memories.host.rss())),
                shapes=judge.spikes.describe(),
                distinct_shapes=judge.spikes.rule.distinct,
                convolutions=self._faults.attempt("the convolution table", self._study.convolutions) or [],
                alerts=[alert.copy() for alert in self._alerts.alerts.values()],
                degraded=[
                    *self._faults.describe(),
                    *filter(None, [self._study.degraded, self._recorder.trouble]),
                ],
                delivery=Delivery(
                    urls=list(settings.alertmanager),
                    auth_file=str(settings.alertmanager_auth_file or "") or None,
                    ca_file=str(settings.alertmanager_ca_file or "") or None,
                ),
                ring_file=self._ring.path,
                kill_counter=self._surroundings.kill_counter,
            )

    def describe_as_recorded(self) -> Process:
        """With the rank and attempt that the recording was given."""
        process = self.describe()
        if writer := self._recorder.writer:
            process["rank"], process["attempt"] = writer.rank, writer.attempt
        return process

    def stand_down(self) -> None:
        """Removes whatever a diagnosis has installed in the job."""
        with self._judge.lock:
            self._faults.attempt("ending the leak diagnosis", self._judge.leaks.close)
        self._look.close()
        allocator.observe_ooms(None)

    def finish(self, status: Status) -> None:
        attempt, judge = self._faults.attempt, self._judge
        with judge.lock:
            attempt("judging the last steps", judge.judge_waiting)
            judge.leaks.judging = False  # what the job has freed on its way out resolves nothing
            attempt("closing the last step", self.steps.finish, status == "finished")
            self.failures.announce()
            attempt("judging the last steps", judge.judge_waiting)
            attempt("the spike rule", judge.spikes.finish, judge.steps)
            if status != "terminated":
                attempt("leak diagnosis", judge.leaks.finish)
        self.stand_down()
        if self._driver.stop(0.5):
            attempt("closing NVML", self._surroundings.close)
        elif self._memories.devices:
            self._faults.turn_off("NVML", "a driver call did not return")
        final = self.describe()
        end(final, status)
        final["ring_file"] = None
        self._final = final
        if self._chores.stop(_LAST_WRITE_SECONDS):
            self._recorder.close()
            self._memories.host.close()
        self._ring.remove()

    def _history(self) -> History:
        with self._judge.lock:
            return {memory: list(trace.spans) for memory, trace in self._memories.traces.items() if trace.spans}

    def _watch_devices(self) -> None:
        if len(self._memories.devices) == 1:
            self._driver.start()
            self._faults.attempt(
                "observing failed allocations", allocator.observe_ooms, self.failures.allocation_failed
            )
