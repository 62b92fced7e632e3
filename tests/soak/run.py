"""Rounds of traffic. Each is a storm with every fault, a calm, an endless reply and a rest.

Counters are compared with usage exactly only in a calm, because an abandoned request reports no
usage. Under faults they are never lower.
"""

import asyncio
import time
from collections import Counter
from contextlib import suppress
from itertools import combinations, cycle
from typing import NamedTuple

import psutil

from tests.soak.batches import Batch
from tests.soak.changes import Changes
from tests.soak.endless import read_without_end
from tests.soak.traffic import (
    CHAT,
    EMBEDDINGS,
    KEYS,
    PATIENCE,
    Answer,
    BrokenPromiseError,
    ClearError,
    Client,
    Tally,
    probe_texts,
    require,
    vectors_agree,
)

# `pinned` is never evicted or killed: it shows a long-lived worker's memory, and that other
# workers' deaths stay contained. The other two take turns in the pool's one remaining place.
PINNED, VICTIMS = "pinned", ("hybrid", "embed")
_CLIENT_MODELS = (PINNED, "hybrid", PINNED, "embed", PINNED, "hybrid")
_CALM = {"probe": 8, "marked": 4, "conversation": 3, "bad_request": 2}
_STORM = _CALM | {"disconnect": 4, "stall": 1, "outgrow": 0.3}
_CALM_EMBED = {"embed": 8, "bad_request": 1}
_STORM_EMBED = _CALM_EMBED | {"disconnect": 2}
_AFTER_A_KILL = ("worker_failed", "unavailable")
# The soak's reader buffer is small. On a busy machine even a client that reads can fall behind it.
_LARGER_THAN_THE_BUFFER = ("stall", "outgrow")
_BATCH_LINES = 180
COUNTERS = (
    "corral_prompt_tokens_total",
    "corral_cached_prompt_tokens_total",
    "corral_generated_tokens_total",
)


class Rest(NamedTuple):
    front_megabytes: float
    worker_megabytes: float
    descriptors: int
    processes: int


class Soak:
    def __init__(self, server, hub, clients, seed):
        self.server = server
        self.tally = Tally()
        self.rests = []
        self.kills = 0
        self.pauses = 0
        self.batch_lines = 0
        # What each probe text gave each model when it had the server to itself.
        self.alone = {}
        self.changes = Changes(server, hub, kept=PINNED, changed="hybrid")
        # The tokens for which counters and usage were compared exactly.
        self.audited = Counter()
        self._front = psutil.Process(server.process.pid)
        self._victims = cycle(VICTIMS)
        self._victim = None
        self._clients = [
            Client(server.url, model, f"{seed} {index}", self.tally)
            for index, model in zip(range(clients), cycle(_CLIENT_MODELS))
        ]

    async def record_answers_alone(self):
        for model in (PINNED, *VICTIMS):
            first, *others = (client for client in self._clients if client.model == model)
            for text in probe_texts():
                if model == "embed":
                    (first.alone[text],) = await first.vectors([text])
                else:
                    first.alone[text] = await first.greedy(text)
            agree = vectors_agree if model == "embed" else Answer.agrees_with
            pairs = list(combinations(first.alone.values(), 2))
            confused = sum(agree(*pair) for pair in pairs)
            require(confused < len(pairs) / 2, f"{model}'s answers are too alike to show a mix-up")
            self.alone[model] = first.alone
            for client in others:
                client.alone = first.alone

    async def round(self, seconds):
        self._victim = next(self._victims)
        served = self.tally.served.copy()
        counted, used = await self._phase(0.75 * seconds, storm=True)
        self._expect(counted >= used, f"counters fell short of usage: {counted} < {used}")
        # Tokens of failed and abandoned requests reach no usage, so only a calm can be exact.
        counted, used = await self._phase(0.25 * seconds, storm=False)
        self._expect(counted == used, f"counters differ from usage: {counted} != {used}")
        self.audited += used
        await self._endless()
        for model in (PINNED, *VICTIMS):
            self._expect(self.tally.served[model] > served[model], f"{model} starved for a round")
        self.rests.append(await self._rest())

    async def close(self):
        for client in self._clients:
            await client.http.aclose()

    async def _phase(self, seconds, *, storm):
        """Returns how far the server's counters and the clients' usage each rose."""
        counted, used = self._counters(), self.tally.usage.copy()
        batches = self._start_batches() if storm else []
        deadline = time.monotonic() + seconds
        async with asyncio.TaskGroup() as group:
            for client in self._clients:
                group.create_task(
                    self._keep_sending(client, lambda: time.monotonic() > deadline, storm)
                )
            if storm:
                group.create_task(self._kill_once(seconds / 4, deadline))
                group.create_task(self._change())
        for batch in batches:
            self._check_batch(batch)
        self.server.wait_until(self._idle, "every request to end")
        return self._counters() - counted, self.tally.usage - used

    def _start_batches(self):
        def start(endpoint, *models):
            alone = {model: self.alone[model] for model in models}
            return Batch(self.server, KEYS["batches"], endpoint, alone, _BATCH_LINES)

        # One that began with the pinned model would not meet the other's kill.
        return [start(CHAT, "hybrid"), start(CHAT, PINNED, "hybrid"), start(EMBEDDINGS, "embed")]

    def _check_batch(self, batch):
        try:
            self.batch_lines += batch.check(self.server)["request_counts"]["completed"]
        except BrokenPromiseError as error:
            self._expect(False, str(error))

    async def _endless(self):
        """Calm traffic for the model that an endless reply keeps out, until the reply is back."""
        reader = Client(self.server.url, "hybrid", 0, self.tally, key="endless")
        over = asyncio.Event()

        async def is_back():
            loads = await self._loads_of(reader.model)
            for client in self._clients:
                group.create_task(self._keep_sending(client, over.is_set, storm=False))
            while await self._loads_of(reader.model) == loads:  # noqa: ASYNC110
                await asyncio.sleep(0.5)

        async with asyncio.TaskGroup() as group, reader.http:
            try:
                async with asyncio.timeout(PATIENCE):
                    await read_without_end(reader, is_back)
                self.pauses += 1
            except (BrokenPromiseError, ClearError, TimeoutError) as error:
                self._expect(False, f"an endless reply: {error!r}")
            finally:
                over.set()
        self.server.wait_until(self._idle, "every request to end")

    async def _loads_of(self, model):
        return await asyncio.to_thread(self.server.metric, "corral_model_loads_total", model=model)

    async def _keep_sending(self, client, is_over, storm):
        calm, stormy = (_CALM_EMBED, _STORM_EMBED) if client.model == "embed" else (_CALM, _STORM)
        mix = stormy if storm else calm
        while not is_over():
            (action,) = client.random.choices(list(mix), list(mix.values()))
            self.tally.outcomes[action, await self._attempt(client, action, storm)] += 1
            await asyncio.sleep(client.random.uniform(0, 0.2))

    async def _attempt(self, client, action, storm):
        try:
            async with asyncio.timeout(PATIENCE):
                await getattr(client, action)()
        except ClearError as error:
            killed = storm and client.model == self._victim and error.code in _AFTER_A_KILL
            # A reply that was paused cannot go on with the new file.
            replaced = storm and client.model == "hybrid" and "was replaced" in str(error)
            if (
                killed
                or replaced
                or (action in _LARGER_THAN_THE_BUFFER and "reader_buffer" in str(error))
            ):
                await asyncio.sleep(0.5)
                return error.code
            problem = f"an error with no cause: {error.status} {error}"
        except BrokenPromiseError as error:
            problem = str(error)
        except Exception as error:
            problem = repr(error)
        else:
            return "as expected"
        self._expect(False, f"{action} on {client.model}: {problem}")
        return "violation"

    async def _kill_once(self, delay, deadline):
        await asyncio.sleep(delay)
        while time.monotonic() < deadline:
            status = await asyncio.to_thread(self.server.model, self._victim)
            workers = {child.pid: child for child in self._front.children()}
            if status["state"] == "ready" and status["pid"] in workers:
                with suppress(psutil.NoSuchProcess):
                    workers[status["pid"]].kill()
                    self.kills += 1
                    return
            await asyncio.sleep(0.05)

    async def _change(self):
        try:
            await asyncio.to_thread(self.changes.round)
        except BrokenPromiseError as error:
            self._expect(False, str(error))

    async def _rest(self):
        """With the same models loaded and no client connected, so that rounds are comparable."""
        await self.close()
        self.server.http.post("/admin/models/load", json={"model": "hybrid"}).raise_for_status()
        for client in self._clients:
            client.reconnect()
        await asyncio.sleep(0.5)
        worker = psutil.Process(self.server.model(PINNED)["pid"])
        return Rest(
            self._front.memory_info().rss / 1e6,
            worker.memory_info().rss / 1e6,
            self._front.num_fds(),
            len(self._front.children(recursive=True)),
        )

    def _idle(self):
        names = ("corral_requests_running", "corral_requests_waiting")
        return not any(self.server.metric(name) for name in names)

    def _counters(self):
        return Counter({name: round(self.server.metric(name)) for name in COUNTERS})

    def _expect(self, condition, problem):
        if not condition:
            self.tally.violations[problem[:300]] += 1
