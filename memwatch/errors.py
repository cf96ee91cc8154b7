class MemwatchError(Exception):
    """Bad input or a missing prerequisite. The message is one line that names the cause."""
