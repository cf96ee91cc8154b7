"""The live page's routes."""

from collections.abc import Iterable
from typing import Any

from memwatch.settings import Settings


class Pages:
    def __init__(self, settings: Settings, token: str) -> None:
        self._settings, self._token = settings, token

    def __call__(self, environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        start_response("404 Not Found", [("Content-Type", "text/plain")])
        return [b"not found\n"]
