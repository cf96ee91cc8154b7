"""Who holds the most memory right now."""

from collections import defaultdict

from memwatch.diagnosis.census import Census, Request, take_census
from memwatch.diagnosis.findings import finding_for
from memwatch.diagnosis.growth import Growth
from memwatch.diagnosis.places import Place, format_path
from memwatch.memory import Memory
from memwatch.recording.model import Finding, Holding


class Inventory:
    """One census, taken while the memory is still held. It keeps names and numbers, to be asked about later."""

    def __init__(self, memory: Memory) -> None:
        self._census = take_census(Request(memory, every_graph=True))

    def largest(self, most: int = 5) -> list[Holding]:
        return holders_in(self._census, most)

    def container_over(self, least_bytes: float) -> Finding | None:
        growth = Growth()
        growth.add_empty(self._census, 0, remote_too=False)
        growth.add(self._census, 1, wide=False)
        for suspect in growth.suspects():
            if suspect.way == "items" and suspect.place.length > 1 and suspect.bytes > least_bytes:
                return finding_for(suspect, self._census.files, None)
        return None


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
        if place.length and all(part.edge.kind == "item" for part in parts) and place.length > 16:
            parts = []
        waiting += parts
        rest = place.total - sum(part.total for part in parts)
        if not parts or rest >= place.total / 20:
            sizes[format_path(place.path, census.files)] += rest
    largest = sorted(sizes.items(), key=lambda pair: -pair[1])[:most]
    return [Holding(holder=holder, bytes=round(size)) for holder, size in largest if size >= 1]
