"""Where the running service can be reached: for people, with the page's token, and for Prometheus's file discovery."""

import json
from contextlib import suppress

from memwatch.recording import layout
from memwatch.settings import Settings

_ADDRESS_FILE = "service.json"
_TARGETS_FILE = "targets.json"


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def publish(settings: Settings, host: str, port: int, token: str) -> str:
    """Returns the address as seen from this node."""
    folder, everywhere = layout.node_folder(settings.dir, settings.node), host in ("0.0.0.0", "::")
    address = format_address("localhost" if everywhere else host, port)
    target = format_address(settings.node, port) if everywhere else address
    with suppress(OSError):  # a full disk
        layout.write_json(folder / _ADDRESS_FILE, {"address": address, "token": token})
        layout.write_json(folder / _TARGETS_FILE, [{"targets": [target]}])
    return address


def withdraw(settings: Settings) -> None:
    for name in (_ADDRESS_FILE, _TARGETS_FILE):
        with suppress(OSError):
            (layout.node_folder(settings.dir, settings.node) / name).unlink()


def service_runs(settings: Settings) -> bool:
    return layout.is_locked(layout.service_lock(settings.dir, settings.node))


def page_link(settings: Settings) -> str | None:
    with suppress(OSError, ValueError, KeyError):
        if service_runs(settings):
            found = json.loads((layout.node_folder(settings.dir, settings.node) / _ADDRESS_FILE).read_bytes())
            return f"http://{found['address']}/?token={found['token']}"
    return None
