"""Each setting is defined once, here. An argument beats a MEMWATCH_* variable, which beats the TOML file."""

import os
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from memwatch.errors import MemwatchError

PREFIX = "MEMWATCH_"
FILE_VARIABLE = "MEMWATCH_CONFIG"
DEFAULT_LISTEN = ("127.0.0.1", 21940)
LONGEST_NAME = 200
LARGEST_FILE = 64 * 1024

_SWITCHES = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)


def parse_size(text: str) -> int:
    """`512MiB`, `512 mib`, `1.5 GB` or plain bytes. KB, MB and GB are powers of ten."""
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]{1,9})?)\s*(?:([kmgt])(i?)b|b)?", text.strip().lower())
    if not match:
        raise MemwatchError(f"{text!r} is not a size; write it like 512MiB or 1.5GB")
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** ("kmgt".index(prefix) + 1 if prefix else 0))


def _switch(text: str) -> bool:
    if text.lower() not in _SWITCHES:
        raise MemwatchError(f"{text!r} is neither 1 (true, yes, on) nor 0 (false, no, off)")
    return _SWITCHES[text.lower()]


def _name(text: str) -> str:
    if len(text) > LONGEST_NAME or not text.isprintable():
        raise MemwatchError(f"a name has at most {LONGEST_NAME} characters, all of them printable")
    return text


def _path(text: str) -> Path:
    if not text.isprintable():
        raise MemwatchError(f"{text!r} is not a path")
    return Path(os.path.abspath(os.path.expanduser(text)))


def _readable_file(text: str) -> Path:
    path = _path(text)
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        # Not echoed: the likeliest mistake is the password itself in place of its file.
        raise MemwatchError("it must be the path of a readable file")
    return path


def _address(text: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[([0-9a-fA-F:]+)\]|([\w.-]+)):([0-9]{1,5})", text)
    if not match or int(match[3]) > 65535:
        raise MemwatchError(f"{text!r} is not HOST:PORT, such as 127.0.0.1:21940")
    return match[1] or match[2], int(match[3])


def _urls(text: str) -> tuple[str, ...]:
    if re.search("[@?#]", text):
        raise MemwatchError(
            "a URL here is recorded, so it may hold no credentials or query; "
            "put user:password in a file and name that in MEMWATCH_ALERTMANAGER_AUTH_FILE"
        )
    urls = tuple(url.rstrip("/").removesuffix("/api/v2/alerts") for url in text.replace(",", " ").split())
    for url in urls:
        try:
            parts = urlsplit(url)
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.isprintable()
        except ValueError:
            valid = False
        if not valid:
            raise MemwatchError(f"{url!r} is not a base URL, such as http://localhost:9093")
    return urls


def _share(text: str) -> float:
    match = re.fullmatch(r"([0-9]*\.?[0-9]+)\s*%", text)
    if not match or not 0 < float(match[1]) <= 100:
        raise MemwatchError(f"{text!r} is not a percentage above 0 and up to 100, such as 1%")
    return float(match[1]) / 100


def _xdg_folder(variable: str, fallback: str) -> Path:
    return _path(os.environ.get(variable) or fallback) / "memwatch"


def _setting(parse: Callable[[str], object], default: Callable[[], object] = lambda: None) -> Any:
    return field(default_factory=default, metadata={"parse": parse})


@dataclass(frozen=True)
class Settings:
    dir: Path = _setting(_path, lambda: _xdg_folder("XDG_STATE_HOME", "~/.local/state"))
    keep: int = _setting(parse_size, lambda: 1 << 30)
    run: str | None = _setting(_name)
    node: str = _setting(_name, lambda: os.uname().nodename)
    listen: tuple[str, int] | None = _setting(_address)
    serve: bool = _setting(_switch, lambda: True)
    alertmanager: tuple[str, ...] = _setting(_urls, tuple)
    alertmanager_auth_file: Path | None = _setting(_readable_file)
    alertmanager_ca_file: Path | None = _setting(_readable_file)
    disable: bool = _setting(_switch, lambda: False)
    diagnose: bool = _setting(_switch, lambda: True)
    budget: float = _setting(_share, lambda: 0.01)


_PARSERS = {setting.name: setting.metadata["parse"] for setting in fields(Settings)}


def load_settings(**arguments: object) -> Settings:
    variables = {name: value for name, value in os.environ.items() if _is_setting(name, value)}
    file = _find_file()
    values = _parse(_read_file(file), f"{file}: ", file.parent) if file else {}
    return Settings(**values | _parse(variables, "", Path()) | _parse(arguments, "argument ", Path()))


def _is_setting(name: str, value: str) -> bool:
    # Kubernetes gives every pod such variables for a Service whose name begins with memwatch.
    service_link = value.startswith("tcp://") or re.search(r"_SERVICE_(HOST|PORT)|_PORT_\d+_", name)
    return name.startswith(PREFIX) and name != FILE_VARIABLE and not (service_link and name != "MEMWATCH_LISTEN")


def _find_file() -> Path | None:
    if named := os.environ.get(FILE_VARIABLE):
        return _path(named)
    usual = (_path("memwatch.toml"), _xdg_folder("XDG_CONFIG_HOME", "~/.config") / "memwatch.toml")
    return next(filter(os.path.isfile, usual), None)


def _read_file(path: Path) -> dict[str, object]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        if path.stat().st_size > LARGEST_FILE:
            raise MemwatchError(f"{path}: a settings file has at most {LARGEST_FILE // 1024} KiB")
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise MemwatchError(f"{path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise MemwatchError(f"{path}: not TOML in UTF-8: {error}") from None


def _parse(given: Mapping[str, object], origin: str, folder: Path) -> dict[str, Any]:
    """Relative paths start from `folder`."""
    values: dict[str, Any] = {}
    for key, value in given.items():
        name = key.upper().removeprefix(PREFIX).lower().replace("-", "_")
        if name not in _PARSERS:
            raise MemwatchError(f"{origin}unknown setting {key!r}{_suggestion(key, name)}")
        if name in values:
            raise MemwatchError(f"{origin}{name} is set twice")
        if isinstance(value, dict):
            raise MemwatchError(f"{origin}{key}: takes a value, not a table")
        text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value).strip()
        if value is None or not text:
            continue
        if _PARSERS[name] in (_path, _readable_file):
            text = os.path.join(folder, os.path.expanduser(text))
        try:
            values[name] = _PARSERS[name](text)
        except MemwatchError as error:
            raise MemwatchError(f"{origin}{key}: {error}") from None
    return values


def _suggestion(key: str, name: str) -> str:
    from difflib import get_close_matches

    for close in get_close_matches(name, _PARSERS, n=1):
        return f"; did you mean {PREFIX + close.upper() if key.startswith(PREFIX) else close}?"
    return f"; the settings are {', '.join(_PARSERS)}"
