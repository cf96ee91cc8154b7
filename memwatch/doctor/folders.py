"""Whether a folder can take a recording."""

import os
import tempfile
from pathlib import Path


def write_error(folder: Path) -> str | None:
    """Tries it where the folder is or would be made, and leaves nothing there."""
    try:
        existing = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
        with tempfile.TemporaryFile(dir=existing, buffering=0) as file:
            file.write(b"\0")
    except OSError as error:
        return error.strerror
    return None
