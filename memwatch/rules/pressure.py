"""Early warnings: peaks close to the limit, and fragmentation that costs retries."""

from collections import deque

from memwatch.recording.model import Severity

NEAR_SHARE = 0.92  # above it, one more large tensor seldom fits
CLEAR_SHARE = 0.88  # lower, so that a job at the edge does not flap
NEAR_READINGS = 3
CLEAR_READINGS = 200
WARM_UP_READINGS = 10
RISE_SHARE = 0.01

# Healthy jobs retry a few times while the cache meets new shapes.
LEAST_RETRIES = 5
RETRY_WINDOW_STEPS = 500
LEAST_SPLIT_SHARE = 0.1


class NearLimitRule:
    """`severity` is None, info while the share stays where it was from the start, and warning once it has risen."""

    def __init__(self) -> None:
        self.severity: Severity | None = None
        self.share = 0.0  # the highest since it came near
        self._readings = self._near = self._clear = 0
        self._early_share = 0.0

    def is_at_rest(self, share: float) -> bool:
        """Whether peaks up to this share would change nothing."""
        return share < CLEAR_SHARE and not self._near and self._readings >= WARM_UP_READINGS

    def observe(self, share: float) -> bool:
        """Takes a peak as a share of the limit. True if the verdict changed."""
        self._readings += 1
        if self._readings <= WARM_UP_READINGS:
            self._early_share = max(self._early_share, share)
        if share < CLEAR_SHARE:
            self._clear += 1
            if self._clear < CLEAR_READINGS or not self._near:
                return False
            was_firing, self.severity, self.share, self._near = bool(self.severity), None, 0.0, 0
            return was_firing
        self._clear = 0
        if share < NEAR_SHARE:
            return False
        self._near += 1
        before = self.severity, round(self.share, 2)
        self.share = max(self.share, share)
        if self._near < NEAR_READINGS or self._readings < WARM_UP_READINGS:
            return False
        self.severity = "warning" if self.share > self._early_share + RISE_SHARE else "info"
        return before != (self.severity, round(self.share, 2))


class FragmentationRule:
    """Counts the steps in which the allocator had to flush its cache although much of it was free but split."""

    def __init__(self) -> None:
        self.severity: Severity | None = None
        self.retry_steps: deque[int] = deque(maxlen=RETRY_WINDOW_STEPS)
        self.split = 0
        self._retries = self._ooms = 0

    def is_at_rest(self, retries: int) -> bool:
        return retries == self._retries and not self.severity

    def observe(self, step: int, retries: int, ooms: int, peak: int, split: int, limit: int) -> bool:
        """Takes the allocator's running counts, and the step's peak and most split bytes. True if judged anew."""
        if self.is_at_rest(retries):
            return False
        # A failed allocation retries too, whatever its cause.
        retried = retries > self._retries and ooms == self._ooms
        self._retries, self._ooms = retries, ooms
        while self.retry_steps and self.retry_steps[0] <= step - RETRY_WINDOW_STEPS:
            self.retry_steps.popleft()
        if retried and step > WARM_UP_READINGS and split >= LEAST_SPLIT_SHARE * limit:
            self.retry_steps.append(step)
            self.split = split
            if self.severity or len(self.retry_steps) >= LEAST_RETRIES:
                tight = self.severity == "warning" or peak + split >= NEAR_SHARE * limit
                self.severity = "warning" if tight else "info"
                return True
        elif self.severity and not self.retry_steps:
            self.severity = None
            return True
        return False
