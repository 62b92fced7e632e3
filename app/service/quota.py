"""What a key may take: the sequences that it has open, and its tokens for the day."""

from asyncio import CancelledError
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, time, timedelta
from functools import partial

from app.config.settings import Limits
from app.core.caller import Caller
from app.core.errors import BudgetSpentError, CorralError, OverloadedError
from app.core.events import Accepted, Delta, Finished, JobEvent, Scheduled
from app.core.jobs import Embed, Job, Rerank
from app.core.prompt import Prompt, Text, Tokens
from app.pool.workers.events import Watcher
from app.state.usage import Account, Ledger, today

_CHARACTERS_PER_TOKEN = 4


class QuotaError(OverloadedError):
    """A key has too many sequences open."""


class Quotas:
    """Opens a `Tab` for each request whose key has tokens left, and room for its sequences."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._queued: Counter[str] = Counter()
        # The choices, inputs and documents of each key's open requests.
        self._open: Counter[tuple[str, bool]] = Counter()

    @asynccontextmanager
    async def tab(
        self, caller: Caller, model: str, sequences: int, limits: Limits
    ) -> AsyncIterator["Tab"]:
        if caller.daily_tokens:
            await self._ledger.catch_up()
        account = self._ledger.account(caller.tenant, caller.name, model, caller.record.user)
        tab = Tab(self._ledger, self._queued, account, caller)
        if refusal := tab.refusal():
            raise refusal
        # A key's background work must not use up the quota of its other requests.
        key = caller.name, caller.background
        held, limit = self._open[key], limits.sequences_per_key
        # A key's only request is limited by `batch_inputs` alone, since retrying cannot help it.
        if held and sequences and held + sequences > limit:
            raise QuotaError(
                f"This key's open requests have {held:,} choices or inputs, and {sequences:,} more "
                f"would exceed {limit:,} (limits.sequences_per_key). "
                "Send the request again when one has ended."
            )
        self._open[key] += sequences
        try:
            yield tab
        except (CorralError, CancelledError) as error:
            # A line that outran its budget pays, or its batch would repeat it without end.
            if not isinstance(error, BudgetSpentError):
                tab.held.clear()
            raise
        finally:
            self._open[key] -= sequences
            tab.close()


@dataclass(slots=True)
class _Charge:
    """What one job has been charged so far."""

    # The length of its prompt, which is charged when the job is scheduled.
    accepted: int = 0
    is_scheduled: bool = False
    prompt: int = 0
    cached: int = 0
    generated: int = 0


class Tab:
    """Charges one request's tokens as the worker reports them, even after its client has left.

    A request starts if its key is under budget, counting the prompts that wait before it, so that
    a burst cannot slip past together. It is then cut short only if the key gets a whole context
    past the budget, which lets an ordinary reply finish and stops an endless one.

    A batch's line is sent again unless its result is saved, so its charge is held until then.
    """

    def __init__(
        self, ledger: Ledger, queued: Counter[str], account: Account, caller: Caller
    ) -> None:
        self._ledger = ledger
        self._account = account
        self._budget = caller.daily_tokens
        self._is_batched = bool(caller.batch)
        self._record = caller.record
        # The prompt, cached and generated tokens that a batch's line will be charged.
        self.held: Counter[str] = Counter()
        # Tokens that are accepted or held, and not yet charged: each tenant's, and this request's.
        self._queued = queued
        self._own_queued = 0
        self._is_started = self._is_counted = self._is_refused = self._is_closed = False

    def refusal(self, grace: int = 0) -> BudgetSpentError | None:
        if not self._budget:
            return None
        tenant = self._account.tenant
        used = self._ledger.spent(tenant) + self._queued[tenant]
        if used < self._budget + grace:
            return None
        lifts = datetime.combine(today() + timedelta(days=1), time(), UTC)
        return BudgetSpentError(
            f"This API key has used {used:,} of its daily budget of {self._budget:,} tokens "
            f"(daily_tokens). The limit lifts at {lifts:%Y-%m-%d %H:%M} UTC.",
            retry_after=(lifts - datetime.now(UTC)).total_seconds(),
        )

    def watch(self, jobs: Sequence[Job], context: int) -> Watcher:
        """Returns what must be shown every event of these jobs. Raises if they may not start."""
        # An encoder does not say how long its inputs are until it has finished.
        first = jobs[0]
        if isinstance(first, Embed | Rerank) and (
            refusal := self._start(_estimate(first, context))
        ):
            raise refusal
        return partial(self._see, [_Charge() for _ in jobs], context)

    def close(self) -> None:
        self._is_closed = True
        if self.held:
            self._record.settle = self._settle
        else:
            self._dequeue(self._own_queued)

    def _settle(self, pays: bool) -> None:
        self._dequeue(self._own_queued)
        if pays:
            held = self.held
            self._ledger.add(self._account, 1, held["prompt"], held["cached"], held["generated"])

    def _see(
        self, charges: list[_Charge], context: int, index: int, event: JobEvent
    ) -> BudgetSpentError | None:
        if self._is_refused:
            return None
        job = charges[index]
        match event:
            case Delta():
                if not job.is_scheduled:
                    self._schedule(job, 0)
                self._charge(job, job.prompt, job.cached, job.generated + event.tokens)
                return None if event.stop else self.refusal(grace=context)
            case Accepted():
                job.accepted = event.prompt_tokens
                return self._start(job.accepted)
            case Scheduled() if not job.is_scheduled:
                self._schedule(job, event.source.cached)
            # A job that was cancelled while it waited has cost nothing.
            case Finished(usage=usage) if job.is_scheduled or not event.cancelled:
                self._charge(job, usage.prompt_tokens, usage.cached_tokens, usage.generated_tokens)
        return None

    def _start(self, prompt_tokens: int) -> BudgetSpentError | None:
        if self._is_closed:
            return None
        if not self._is_started and (refusal := self.refusal()):
            self._is_refused = True
            return refusal
        self._is_started = True
        self._enqueue(prompt_tokens)
        return None

    def _schedule(self, job: _Charge, cached: int) -> None:
        job.is_scheduled = True
        self._dequeue(job.accepted)
        self._charge(job, job.accepted, cached, 0)

    def _enqueue(self, tokens: int) -> None:
        self._own_queued += tokens
        self._queued[self._account.tenant] += tokens

    def _dequeue(self, tokens: int) -> None:
        tokens = min(tokens, self._own_queued)
        self._own_queued -= tokens
        self._queued[self._account.tenant] -= tokens

    def _charge(self, job: _Charge, prompt: int, cached: int, generated: int) -> None:
        """Brings a job's charge up to these totals."""
        more = prompt - job.prompt, cached - job.cached, generated - job.generated
        job.prompt, job.cached, job.generated = prompt, cached, generated
        if any(more) and not self._is_batched:
            self._ledger.add(self._account, int(not self._is_counted), *more)
            self._is_counted = True
        elif any(more) and not self._is_closed:
            self.held.update(prompt=more[0], cached=more[1], generated=more[2])
            self._enqueue(more[0] + more[2])


def _estimate(job: Embed | Rerank, context: int) -> int:
    if isinstance(job, Rerank):
        sizes = [(len(job.query) + len(each)) // _CHARACTERS_PER_TOKEN for each in job.documents]
    else:
        sizes = list(map(_tokens_in, job.inputs))
    return sum(min(size + 1, context) for size in sizes)


def _tokens_in(item: str | list[int] | Prompt) -> int:
    if isinstance(item, Prompt):
        texts = sum(_tokens_in(each.text) for each in item.segments if isinstance(each, Text))
        return texts + sum(len(each.ids) for each in item.segments if isinstance(each, Tokens))
    return len(item) // (_CHARACTERS_PER_TOKEN if isinstance(item, str) else 1)
