"""memwatch's own version."""


def installed_version() -> str:
    from importlib.metadata import PackageNotFoundError, version

    try:
        return version("memwatch")
    except PackageNotFoundError:
        return "(not installed)"
