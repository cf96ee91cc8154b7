"""Checks of the user's settings, recording folder and Alertmanagers. No value of a setting is ever shown."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

from memwatch.doctor.folders import write_error
from memwatch.doctor.redact import redact
from memwatch.doctor.result import Failed, Skipped, judge
from memwatch.service.alertmanager import Target, post
from memwatch.settings import PARSERS, load_job_settings

_SETTING = re.compile(rf"\bMEMWATCH_[A-Z_]+\b|(?<=: )(?:{'|'.join(PARSERS)})(?=: )")


def settings() -> str:
    loaded = load_job_settings()
    if loaded.problems:
        names = (found[0] if (found := _SETTING.search(problem)) else "a file" for problem in loaded.problems)
        raise Failed(f"not in force: {', '.join(dict.fromkeys(names))}; `memwatch run true` says why")
    if loaded.disable:
        raise Skipped("they switch memwatch off")
    return "every variable and file was understood"


def folder() -> str:
    if error := write_error(load_job_settings().dir):
        raise Failed(f"MEMWATCH_DIR cannot be written ({error}), so recordings go to a temporary folder")
    return "MEMWATCH_DIR can be written"


def alertmanager() -> str:
    loaded = load_job_settings()
    if not (urls := loaded.alertmanager):
        raise Skipped("none is in force")
    auth_file, ca_file = (
        str(file) if file else None for file in (loaded.alertmanager_auth_file, loaded.alertmanager_ca_file)
    )
    with ThreadPoolExecutor(len(urls)) as pool:
        # An empty list goes the whole way of an alert, and notifies nobody.
        errors = list(pool.map(lambda url: post(Target(url, auth_file, ca_file), []), urls))
    if any(errors):
        raise Failed(
            "; ".join(f"URL {n} of {len(urls)}: {redact(error)}" for n, error in enumerate(errors, 1) if error)
        )
    return f"{len(urls)} of {len(urls)} accepted an empty list of alerts"


CHECKS = {check.__name__: check for check in (settings, folder, alertmanager)}


def print_result(name: str) -> None:
    print(json.dumps(judge(name, CHECKS[name])))
