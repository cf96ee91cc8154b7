"""Makes other programs' messages fit for a public bug report."""

import os
import platform
import re

_LONGEST = 200
_PRIVATE = re.compile(
    r"""
    (?<!\w)'[^']*' | "[^"]*"                 # quoted values
    | \S*[/\\@]\S*                           # paths, URLs and logins
    | \b\d{1,3}(?:\.\d{1,3}){3}\b            # IPv4 addresses
    | \bGPU-[0-9a-f-]{36}
    """,
    re.VERBOSE,
)


def redact(message: str) -> str:
    message = _PRIVATE.sub("...", " ".join(message.split()))
    for name in filter(None, (platform.node(), os.environ.get("USER"))):
        message = re.sub(rf"\b{re.escape(name)}\b", "...", message)
    return message[:_LONGEST]
