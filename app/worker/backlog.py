"""Holds large requests back, so that each tenant has only so many sequences in memory."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator

from app.core.events import Failed, Finished, JobEvent, Paused
from app.core.jobs import Embed, Generate, Job, Rerank
from app.worker.submission import Submission, size_of

# Costs are in tokens, of about 8 bytes each. A sequence's own objects take as much as this many.
_SEQUENCE_COST = 1024
_CHARACTERS_PER_TOKEN = 4
# Two full batches of short prompts, so that the next is ready before the engine runs dry.
_WINDOW = 2**22
_SMALL = 16 * _SEQUENCE_COST


class Backlog:
    """Requests for many sequences, which wait here as plain text until their tenant has room.

    Other requests need not wait, since the front's limits on requests and bodies bound their cost.
    """

    def __init__(self) -> None:
        self._waiting: defaultdict[str, deque[Submission]] = defaultdict(deque)
        # The tenant and the cost of each job that has been let through and has not ended.
        self._costs: dict[int, tuple[str, int]] = {}
        self._held: Counter[str] = Counter()

    def holds_back(self, submission: Submission) -> bool:
        """Take the request if it is a large one. `released` gives it back."""
        jobs = submission.jobs.values()
        is_large = sum(map(_sequences, jobs)) > 1 and sum(map(_cost, jobs)) > _SMALL
        if is_large:
            self._waiting[submission.tenant].append(submission)
        return is_large

    def discard(self, submission: Submission) -> None:
        if submission in (line := self._waiting.get(submission.tenant, deque())):
            line.remove(submission)

    def released(self) -> Iterator[Submission]:
        for tenant, line in list(self._waiting.items()):
            while line and self._held[tenant] < _WINDOW:
                submission = line.popleft()
                for job_id, job in submission.jobs.items():
                    self._costs[job_id] = tenant, (cost := _cost(job))
                    self._held[tenant] += cost
                yield submission
            if not line:
                del self._waiting[tenant]

    def note_ended(self, events: list[JobEvent]) -> None:
        for event in events if self._costs else ():
            if isinstance(event, Finished | Failed | Paused) and event.job in self._costs:
                tenant, cost = self._costs.pop(event.job)
                self._held[tenant] -= cost


def _sequences(job: Job) -> int:
    match job:
        case Generate():
            return job.n
        case Embed():
            return len(job.inputs)
        case Rerank():
            return len(job.documents)
    return 0


def _cost(job: Job) -> int:
    return _sequences(job) * _SEQUENCE_COST + size_of(job) // _CHARACTERS_PER_TOKEN
