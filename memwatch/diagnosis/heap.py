"""Finds what no variable leads to: iterators on the interpreter's stack, callbacks held by C++, and dead cycles."""

import gc
import sys
from collections import Counter
from itertools import chain, compress, islice, repeat, tee
from operator import is_not
from typing import Any

MOST_OBJECTS = 300_000
_FIRST_WINDOW = 30_000
_WIDEST_WINDOW = 90_000
# Listing the oldest generation takes 8 bytes an object and cannot be interrupted.
_MOST_BLOCKS = 5_000_000


def newest_objects() -> list[Any]:
    """The collector's newest objects, newest first, without tuples.

    A thread that is filling a tuple fails if it finds a second reference to it. So the listing, the filter and the
    release all happen inside the one C call to `list`, during which no other thread runs.
    """
    generations = range(3 if sys.getallocatedblocks() < _MOST_BLOCKS else 2)
    listed = islice(chain.from_iterable(map(reversed, map(gc.get_objects, generations))), MOST_OBJECTS)
    # The padding flushes the last objects out of tee's buffer.
    objects, again = tee(chain(listed, repeat((), 128)))
    return list(compress(objects, map(is_not, map(type, again), repeat(tuple))))


def take_garbage(objects: list[Any], anchor: int | None) -> tuple[list[Any], int | None]:
    """Those of the newest objects that only dead cycles refer to. Empties `objects`, which would count as a referrer.

    This is the collector's own test, on a window: whatever has references from outside the window lives, and so does
    all that it leads to. The anchor, from the previous call, makes the window end where it did then.
    """
    ids = list(map(id, objects[:_WIDEST_WINDOW]))
    del objects[ids.index(anchor) + 1 if anchor in ids else _FIRST_WINDOW :]
    anchor = id(objects[-1]) if objects else None
    window = dict(zip(ids, objects, strict=False))
    small = list(filter(_is_small, objects))
    objects.clear()
    tuples = small
    for _ in range(3):
        tuples = [part for part in gc.get_referents(*tuples) if type(part) is tuple and id(part) not in window]
        tuples = list({id(part): part for part in tuples if _is_small(part)}.values())
        window.update(zip(map(id, tuples), tuples, strict=True))
        small += tuples
    inside = Counter(map(id, gc.get_referents(*small)))
    del small, tuples
    # Two references are ours: the window's, and the argument of getrefcount.
    counts = zip(window, map(sys.getrefcount, window.values()), strict=True)
    living = [key for key, references in counts if references - 2 != inside.get(key, 0)]
    while living:
        found = [window.pop(key) for key in living]
        living = list(window.keys() & map(id, gc.get_referents(*filter(_is_small, found))))
    return list(window.values()), anchor


def _is_small(value: Any) -> bool:
    """A huge container is not opened: its items then count as living."""
    kind = type(value)
    return not (kind is list or kind is dict or kind is set or kind is tuple) or len(value) < 2000
