"""Where the running service can be reached: for people, with the page's token, and for Prometheus's file discovery."""

import json
import os
from contextlib import suppress
from pathlib import Path

from memwatch.recording import layout
from memwatch.settings import Settings


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def publish(settings: Settings, host: str, port: int, token: str) -> str:
    """Returns the address as seen from this node."""
    everywhere = host in ("0.0.0.0", "::")
    address = format_address("localhost" if everywhere else host, port)
    target = format_address(settings.node, port) if everywhere else address
    with suppress(OSError):  # a full disk
        layout.make_private_folder(_target_file(settings).parent)
        layout.write_json(_target_file(settings), [{"targets": [target]}])
        layout.write_json(_address_file(settings), {"address": address, "token": token, "pid": os.getpid()})
    return address


def withdraw(settings: Settings) -> None:
    for file in (_address_file(settings), _target_file(settings)):
        with suppress(OSError):
            file.unlink()


def service_runs(settings: Settings) -> bool:
    return layout.is_locked(layout.service_lock(settings.dir, settings.node))


def page_link(settings: Settings) -> str | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        if service_runs(settings):
            found = json.loads(_address_file(settings).read_bytes())
            return f"http://{found['address']}/?token={found['token']}"
    return None


def _address_file(settings: Settings) -> Path:
    return layout.node_folder(settings.dir, settings.node) / "service.json"


def _target_file(settings: Settings) -> Path:
    """All nodes' lie in one folder, because Prometheus takes a wildcard only in a file's own name."""
    return settings.dir / "targets" / f"{layout.slug(settings.node)}.json"
