"""The agent's life: its hooks in torch, the first model call, forks, and the job's end."""

import atexit
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from memwatch.agent.exit_status import report_exits
from memwatch.agent.faults import Faults
from memwatch.diagnosis import workers
from memwatch.interruptions import pass_on_interruption
from memwatch.recording.model import Status
from memwatch.settings import Settings
from memwatch.torch_private.model_calls import model_calls
from memwatch.torch_private.modules import hide_from_dynamo, input_shapes

if TYPE_CHECKING:
    from memwatch.agent.watch import Watch

_PART = "watching steps"
# A job that has called no model by then is recorded and sampled by the clock.
CLOCK_SECONDS = 5.0


class _Waiting:
    """Listens to model calls while no watch does: the first of them starts one."""

    def __init__(self, first_call: Callable[[], "Watch | None"]) -> None:
        self._first_call = first_call

    def model_called(self, model: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if watch := self._first_call():
            watch.steps.model_called(model, args, kwargs)

    def called_beside(self) -> None:
        if watch := self._first_call():
            watch.steps.called_beside()

    def model_returned(self, _error: BaseException | None) -> None:
        pass

    returned_beside = model_returned


class Agent:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.watch: Watch | None = None
        self._faults = Faults()
        self._stepping: Watch | None = None  # the watch, from the first model call for as long as all is well
        self._armed = True  # waiting for the first model call
        self._ended = False
        self._lock = threading.RLock()
        self._timer: threading.Timer | None = None
        self._failed_at_step: int | None = None
        self._calls = model_calls()
        for hook in (self._before_optimizer, self._after_optimizer, self.mark_step):
            hide_from_dynamo(hook)
        self._undo = [
            self._calls.listen(_Waiting(self._first_call), self._give_up),
            register_optimizer_step_pre_hook(self._before_optimizer).remove,
            register_optimizer_step_post_hook(self._after_optimizer).remove,
        ]
        if settings.diagnose and (undo := self._faults.attempt("looking inside workers", workers.install)):
            self._undo.append(undo)
        self._undo.append(report_exits(self._exit_called))
        atexit.register(self._at_exit)

    def watch_by_the_clock(self) -> None:
        """For a job that asked for memwatch itself. Under `memwatch run`, launchers and helpers stay unwatched."""
        if self._timer is None and self._armed:
            self._timer = threading.Timer(
                CLOCK_SECONDS, self._faults.attempt, ("sampling by the clock", self._on_clock)
            )
            self._timer.name, self._timer.daemon = "memwatch-clock", True
            self._timer.start()

    def begin_watch(self) -> "Watch | None":
        with self._lock:
            if self.watch is None and self._armed:
                self.watch = self._faults.attempt(_PART, self._new_watch)
            return self.watch

    def mark_step(self, batch: object) -> None:
        if is_dynamo_compiling():
            return
        try:
            if watch := self._stepping or self._first_call():
                watch.steps.mark(None if batch is None else input_shapes((batch,), {}))
        except Exception as error:
            pass_on_interruption(error)
            self._give_up(error)

    def stop(self, error: BaseException | None = None) -> None:
        """`error` is what is ending the job, if anything."""
        with self._lock:
            self._armed = False
            self._step_with(None)
            while self._undo:
                self._undo.pop()()
            atexit.unregister(self._at_exit)
            if self._timer:
                self._timer.cancel()
            if self.watch and not self._ended:
                self._ended = True
                self._faults.attempt("ending the recording", self._finish, self.watch, error)

    def after_fork(self) -> None:
        """The child of a launcher may be a rank. The child of a rank is left alone."""
        self._lock, self._timer = threading.RLock(), None
        self.watch = None
        self._step_with(None)

    def _new_watch(self) -> "Watch":
        from memwatch.agent.watch import Watch  # a launcher never needs it

        watch = Watch(self.settings, self._faults, self._calls.models)
        watch.start()
        multiprocessing = sys.modules.get("multiprocessing")
        if multiprocessing and multiprocessing.parent_process():  # whose forks leave by os._exit, with no atexit
            from multiprocessing.util import Finalize

            Finalize(None, self._at_exit, exitpriority=0)
        return watch

    def _on_clock(self) -> None:
        from memwatch.probes.workers import child_pids

        if not child_pids():  # the parent of spawned ranks must not take rank 0
            self.begin_watch()

    def _first_call(self) -> "Watch | None":
        if self._armed:
            with self._lock:  # threads that come meanwhile wait here, so that their calls count too
                if self._armed:
                    self._begin_stepping()
        return self._stepping

    def _begin_stepping(self) -> None:
        if self._timer:
            self._timer.cancel()
        if watch := None if torch.utils.data.get_worker_info() else self.begin_watch():
            watch.saw_first_step()
            self._step_with(watch)
        self._armed = False

    def _step_with(self, watch: "Watch | None") -> None:
        """Model calls go straight to the watch: each Python call on the way would cost a microsecond a step."""
        self._stepping = watch
        self._calls.listener = watch.steps if watch else _Waiting(self._first_call)

    def _before_optimizer(self, optimizer: Optimizer, _args: object, _kwargs: object) -> None:
        if is_dynamo_compiling():
            return
        try:
            if watch := self._stepping:
                watch.sampler.optimizer_began(optimizer)
        except Exception as error:
            pass_on_interruption(error)
            self._give_up(error)

    def _after_optimizer(self, _optimizer: Optimizer, _args: object, _kwargs: object) -> None:
        if is_dynamo_compiling():
            return
        try:
            if watch := self._stepping:
                watch.steps.optimizer_stepped()
        except Exception as error:
            pass_on_interruption(error)
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        watch, self._armed = self._stepping, False
        self._step_with(None)
        self._faults.turn_off(_PART, error)
        if watch:
            self._faults.attempt("ending the diagnoses", watch.stand_down)

    def _exit_called(self, status: object) -> None:
        watch = self._stepping
        if watch and status not in (None, 0) and threading.current_thread() is threading.main_thread():
            self._failed_at_step = watch.steps.steps
            if error := sys.exc_info()[1]:
                watch.failures.raised(error)

    def _at_exit(self) -> None:
        interactive = hasattr(sys, "ps1")  # where the last error is just some cell's
        self.stop(sys.exc_info()[1] or (None if interactive else getattr(sys, "last_value", None)))

    def _finish(self, watch: "Watch", error: BaseException | None) -> None:
        status: Status = "finished"
        if isinstance(error, KeyboardInterrupt):
            status = "terminated"
        elif error and not (isinstance(error, SystemExit) and error.code in (None, 0)):
            status = "failed"
            watch.failures.raised(error)
        elif self._failed_at_step == watch.steps.steps:
            status = "failed"
        watch.finish(status)
