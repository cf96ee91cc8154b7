"""The service's life: its lock, its address, and the loop that notices kills and delivers alerts."""

import logging
import secrets
import signal
import sys
import threading
import time
from collections.abc import Callable

from memwatch.errors import MemwatchError
from memwatch.recording import layout
from memwatch.recording.model import EVENT_SECONDS
from memwatch.service.address import publish, withdraw
from memwatch.service.node import Node
from memwatch.service.notifier import Notifier
from memwatch.service.web import make_server
from memwatch.settings import Settings, load_settings

TICK_SECONDS = 2.0
# A service that a job started stays this long after the last job, for Prometheus to see how it ended...
LINGER_SECONDS = 60
# ...and up to this long while an Alertmanager is down. The next service takes over what is left.
LONGEST_LINGER_SECONDS = 3600


def serve_for_jobs() -> None:
    logging.basicConfig(format="%(asctime)s %(message)s")
    try:
        serve(load_settings(), until_idle=True, on_ready=lambda address: None)
    except MemwatchError as error:
        sys.exit(f"memwatch: {error}")


def serve(settings: Settings, until_idle: bool, on_ready: Callable[[str], None]) -> None:
    layout.make_private_folder(layout.node_folder(settings.dir, settings.node))
    try:
        lock = layout.Lock(layout.service_lock(settings.dir, settings.node))
    except BlockingIOError:
        raise MemwatchError(f"a service is already running for {settings.dir}; `memwatch status` links to it") from None
    node, token = Node(settings.dir, settings.node), secrets.token_urlsafe(24)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    try:
        try:
            server = make_server(settings, node, token)
        except MemwatchError as error:
            if not until_idle:
                raise
            logging.warning("%s; alerts are still delivered", error)
        else:
            threading.Thread(target=server.serve_forever, args=(None,), daemon=True).start()
            on_ready(publish(settings, server.server_name, server.server_port, token))
        _run(node, until_idle, lock.is_in_place)
    finally:
        if lock.is_in_place():
            withdraw(settings)
        lock.release()


def _run(node: Node, until_idle: bool, has_lock: Callable[[], bool]) -> None:
    notifier = Notifier()
    last_busy = time.monotonic()
    # If the folder is deleted the lock goes with it, and the jobs start a new service.
    while has_lock():
        everyone = node.refresh()
        notifier.send(everyone)
        ended = [watched for watched in everyone if watched.process["status"] != "running"]
        owed = [watched for watched in ended if notifier.owes(watched)]
        for watched in ended:
            if time.time() - watched.process["updated_at"] > EVENT_SECONDS and not notifier.owes(watched):
                node.forget(watched.process["id"])
        if len(ended) < len(everyone) or node.has_live_strangers():
            last_busy = time.monotonic()
        if until_idle and time.monotonic() - last_busy > (LONGEST_LINGER_SECONDS if owed else LINGER_SECONDS):
            return
        time.sleep(TICK_SECONDS)
    if not until_idle:
        raise MemwatchError("the service's folder under MEMWATCH_DIR was deleted; start the service again")
