"""Who holds the most memory right now."""

from collections import defaultdict

from memwatch.diagnosis.census import Census, Request, take_census
from memwatch.diagnosis.places import Place, format_path
from memwatch.recording.model import Holding


def largest_holders(memory: str, most: int = 5) -> list[Holding]:
    if memory == "workers":
        return []
    return holders_in(take_census(Request(memory, every_graph=True)), most)


def holders_in(census: Census, most: int) -> list[Holding]:
    """Goes down from each variable for as long as that says more: from `trainer` to `trainer.history`."""
    children: dict[Place | None, list[Place]] = defaultdict(list)
    for place in census.places.values():
        if not place.is_glimpsed:
            children[place.parent].append(place)
    everything = sum(place.total for place in children[None])
    sizes: dict[str, float] = defaultdict(float)
    waiting = list(children[None])
    while waiting:
        place = waiting.pop()
        parts = [part for part in children[place] if part.total >= everything / 20]
        if place.length and all(part.edge[0] == "item" for part in parts) and place.length > 16:
            parts = []
        waiting += parts
        rest = place.total - sum(part.total for part in parts)
        if not parts or rest >= place.total / 20:
            sizes[format_path(place.path)] += rest
    largest = sorted(sizes.items(), key=lambda pair: -pair[1])[:most]
    return [Holding(holder=holder, bytes=round(size)) for holder, size in largest if size >= 1]
