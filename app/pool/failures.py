"""Keeps a model's failures, and decides when it may be tried again."""

import logging
import math
import time

from app.core.errors import CorralError, ModelLoadError, UnavailableError
from app.metrics.model_metrics import ModelMetrics
from app.pool.files import FileStamps

logger = logging.getLogger(__name__)

_CRASH_LOOP = 5
_STABLE_SECONDS = 60.0
_COOLDOWN_SECONDS = 60.0


def backoff(failures: int) -> float:
    """The seconds to wait after so many failures in a row: none, 1, 2, 4, and then a minute."""
    return _COOLDOWN_SECONDS if failures >= _CRASH_LOOP else 2 ** (failures - 1) // 2


class Failures:
    """What went wrong with one model's loads and workers, and what its requests are told."""

    def __init__(self, model: str, metrics: ModelMetrics) -> None:
        # Why the last load failed, or the last worker died.
        self.message: str | None = None
        # Why it could not serve when it last tried. Unlike `message`, it lasts through retries.
        self.cause: CorralError | None = None
        # The files as they were when the last load began.
        self.tried_files: FileStamps | None = None
        self._model = model
        self._metrics = metrics
        self._in_a_row = 0
        self._retry_at = -math.inf

    @property
    def delay(self) -> float:
        """The seconds until the next load may begin."""
        return max(self._retry_at - time.monotonic(), 0.0)

    @property
    def may_be_repaired(self) -> bool:
        """A file has been touched since the last load, perhaps because its copy was completed."""
        return bool(self.tried_files and self.tried_files.touched())

    def load_succeeded(self) -> None:
        self.message = self.cause = None

    def load_failed(self, error: Exception) -> CorralError:
        """Note a failed load, and return what its waiters are told."""
        self.cause = ModelLoadError(f"The model {self._model!r} failed to load: {error}")
        self.message = self.cause.message
        expected = isinstance(error, CorralError | OSError)
        logger.error("%s", self.message, exc_info=None if expected else error)
        self._metrics.load_failures += 1
        self._back_off()
        return self.cause

    def crashed(self, reason: str, uptime: float) -> bool:
        """Note a worker's death, and say whether it makes a crash loop."""
        logger.error("%s", reason)
        self._metrics.crashes += 1
        if uptime >= _STABLE_SECONDS:
            self.forgive()
        self._back_off()
        self.message = reason
        if is_loop := self._in_a_row >= _CRASH_LOOP:
            self.cause = UnavailableError(f"The model {self._model!r} keeps crashing. {reason}")
            self.message = self.cause.message
        return is_loop

    def forgive(self) -> None:
        """Past failures no longer delay a load."""
        self._in_a_row, self._retry_at = 0, -math.inf

    def refuse_if_too_soon(self) -> None:
        if self.cause and (delay := self.delay):
            raise own_copy(self.cause, retry_after=delay)

    def _back_off(self) -> None:
        self._in_a_row += 1
        self._retry_at = time.monotonic() + backoff(self._in_a_row)


def own_copy(error: CorralError, retry_after: float | None = None) -> CorralError:
    """Each request gets its own, since an exception that is raised again keeps every traceback."""
    if isinstance(error, UnavailableError):
        return UnavailableError(error.message, retry_after=retry_after or error.retry_after)
    return ModelLoadError(error.message)
