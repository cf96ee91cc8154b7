"""Ways to end. The exit status and the last words must be the job's own, and the recording must agree."""

import atexit
import os
import signal
import sys
import threading

from harness.scenario import scenario


def ending(exit_status, status):
    return scenario(exit_status=exit_status, status=status, goes_on=False)


@ending(0, "finished")
def exit_through_a_class_attribute(job):
    class App:
        quit = sys.exit  # a builtin is not bound to the instance

    App().quit(0)


@ending(1, "failed")
def exit_with_a_message(job):
    sys.exit("no data")


@ending(1, "failed")
def uncaught_error(job):
    job.model(job.batch()[:, :1])


@ending(-signal.SIGINT, "terminated")
def keyboard_interrupt(job):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    job.model.head.register_forward_hook(lambda *_: signal.raise_signal(signal.SIGINT))
    job.step()


@ending(0, "finished")
def work_after_the_main_thread(job):
    def train_on():
        threading.main_thread().join()
        job.train()
        print("trained on")

    atexit.register(lambda: print("validated", job.model(job.batch()).shape))
    threading.Thread(target=train_on).start()
    sys.exit()


@ending(0, "finished")
def closed_standard_streams(job):
    sys.stderr.close()
    os.close(2)
    job.log = open("log", "w", buffering=1)  # noqa: SIM115
    job.train()
    print("trained", file=job.log)
    sys.exit()


@scenario
def exit_that_is_caught(job):
    try:
        sys.exit(2)
    except SystemExit as error:
        print(error.code, error.__context__)
