"""Finds the largest batch whose step fits in a capacity."""

from collections.abc import Callable

LARGEST_BATCH = 1 << 24


def largest_batch(peak_at: Callable[[int], int], batch: int, peak: int, capacity: int) -> tuple[int, int | None]:
    """The largest batch that fits and its peak, or (0, None). Both it and the next one up have been accounted for.

    A peak is close to a line in the batch, so the line through the last two tries finds it in about four.
    """
    peaks, fits, fails = {batch: peak}, 0, LARGEST_BATCH + 1
    while True:
        fits, fails = (batch, fails) if peaks[batch] <= capacity else (fits, batch)
        if fails - fits == 1:
            return fits, peaks.get(fits)
        tries = list(peaks.items())[-2:]
        (earlier, earlier_peak), (last, last_peak) = tries if len(tries) == 2 else [(0, 0), *tries]
        slope = (last_peak - earlier_peak) / (last - earlier)
        if slope > 0 and len(peaks) < 8:
            guess = last + int((capacity - last_peak) // slope)
        else:
            guess = min((fits + fails) // 2, 8 * fits) if fits else fails // 2
        batch = min(max(guess, fits + 1), fails - 1)
        peaks[batch] = peak_at(batch)
