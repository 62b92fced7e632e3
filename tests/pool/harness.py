"""A pool of scripted models, and the few things that tests do to it."""

import asyncio
import time
from contextlib import asynccontextmanager

from prometheus_client.parser import text_string_to_metric_families

from app.config.model import ModelSettings
from app.config.settings import HubSettings, PoolSettings
from app.core.events import Delta
from app.core.jobs import Generate
from app.core.prompt import Prompt, Text
from app.hub.store import Hub
from app.metrics.registry import Metrics
from tests.fakes.pool import Reply, ScriptedPlacer, commands_of, scripted_pool, write_script

PATIENCE = 120
HELLO = "Hello there."
REPLIES = [
    Reply(when="endless", endless=True),
    *(Reply(when=then, then=then) for then in ("wait", "crash", "hang", "fail")),
    Reply(),
]


def generate(text="hi", **fields):
    return Generate(prompt=Prompt([Text(text)]), **fields)


async def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "Gave up waiting"
        await asyncio.sleep(0.005)


def samples(metrics):
    families = text_string_to_metric_families(metrics.render().decode())
    return [sample for family in families for sample in family.samples]


def metric(metrics, name, **labels):
    named = [s for s in samples(metrics) if s.name == f"corral_{name}"]
    (value,) = [s.value for s in named if labels.items() <= s.labels.items()]
    return value


class Harness:
    def __init__(self, folder, models, hub, queue_depth, reader_buffer, settings):
        self.folder = folder
        tables = {}
        for name, table in models.items():
            own = {key: value for key, value in table.items() if key != "script"}
            source = self.rewrite(name, **table.get("script", {}))
            tables[name] = ModelSettings(source=source, **own)
        self.metrics = Metrics(tables, {"alice": "alice"})
        self.placer = ScriptedPlacer(settings)
        self.pool = scripted_pool(
            settings,
            tables,
            hub or Hub(HubSettings(cache_dir=folder, offline=True)),
            None,
            self.metrics,
            queue_depth=queue_depth,
            reader_buffer=reader_buffer,
            placer=self.placer,
        )
        self.status = self.pool.status

    def rewrite(self, name, **script):
        defaults = {"replies": REPLIES, "gate": str(self.folder / f"{name}.gate")}
        return write_script(self.folder / f"{name}.json", **defaults | script)

    def open_gate(self, name):
        (self.folder / f"{name}.gate").touch()

    def commands(self, name, kind):
        return [c for c in commands_of(self.folder / f"{name}.json") if isinstance(c, kind)]

    def loaded(self):
        return {status.id for status in self.pool.statuses() if status.state == "ready"}

    def metric(self, name, **labels):
        return metric(self.metrics, name, **labels)

    def entry(self, name):
        return self.pool._entries[name]

    def lease(self, name, background=False):
        return self.pool.lease(self.pool.resolve(name), background=background)

    async def ask(self, name, text="hi", **fields):
        lease = self.lease(name, fields.get("background", False))
        async with lease, lease.run(generate(text, **fields)) as events:
            deltas = [event async for _, event in events if isinstance(event, Delta)]
        return "".join(piece.text for delta in deltas for piece in delta.pieces)

    async def occupy(self, name):
        """Start a request that runs until the model's gate opens."""
        running = self.status(name).running
        task = asyncio.create_task(self.ask(name, "wait"))
        await until(lambda: self.status(name).running > running)
        return task

    async def enqueue(self, name):
        """Start a request that is expected to wait for its model."""
        waiting = self.status(name).waiting
        task = asyncio.create_task(self.ask(name))
        await until(lambda: self.status(name).waiting > waiting)
        return task


@asynccontextmanager
async def running(folder, models, *, hub=None, queue_depth=100, reader_buffer=2**20, **settings):
    """`models` maps an id to its settings, with its script's fields under "script"."""
    harness = Harness(folder, models, hub, queue_depth, reader_buffer, PoolSettings(**settings))
    async with asyncio.timeout(PATIENCE), harness.pool:
        yield harness
