"""`make soak`: mixed traffic, faults and floods against real servers on loopback."""

import argparse
import asyncio
import math
import sys
import tempfile
import time
import traceback
from contextlib import contextmanager
from itertools import cycle, islice
from pathlib import Path

from tests.e2e.server import serve
from tests.fakes.tiny_models import write_tiny_model
from tests.soak.batches import Restarts
from tests.soak.changes import published_hub
from tests.soak.flooder import FLOODS
from tests.soak.floods import Floods, flooded_server
from tests.soak.run import PINNED, Rest, Soak
from tests.soak.traffic import ADMIN_KEY, CONTEXT, KEYS

# How far each figure may rise between the end of the warm-up and the end of the run.
_ALLOWED_GROWTH = Rest(front_megabytes=15, worker_megabytes=15, descriptors=2, processes=0)
_SERVER_FIGURES = {
    "Model loads": "corral_model_loads_total",
    "Evictions": "corral_model_evictions_total",
    "Crashes seen by the pool": "corral_worker_crashes_total",
    "Preemptions": "corral_preemptions_total",
    "Lines of batches that were sent again": "corral_batch_retries_total",
}


def _models(folder):
    def tiny(kind):
        return str(write_tiny_model(Path(folder, f"{kind}.gguf"), kind))

    # Far fewer cells than the clients ask for together.
    cramped = {"context": CONTEXT, "cache_tokens": 2 * CONTEXT, "speculation": True}
    cramped["work_ahead"] = True
    return {
        PINNED: {"source": tiny("plain"), "pinned": True, "preload": True, **cramped},
        "hybrid": {"source": tiny("hybrid"), **cramped},
        "embed": {"source": tiny("bert")},
    }


async def _run(soak, floods, restarts, seconds):
    """Alternates rounds with floods. Whatever goes wrong, the figures so far are still printed."""
    started = time.monotonic()
    await soak.record_answers_alone()
    names = cycle(FLOODS)
    # A short run has fewer rounds than there are floods, and must still try each.
    per_round = 1 if seconds >= 90 * len(FLOODS) else math.ceil(len(FLOODS) / 2)
    round_seconds, flood_seconds = min(50, seconds / 4), min(15, seconds / 16)
    longest = 0
    while time.monotonic() - started + longest / 2 < seconds or len(soak.rests) < 2:
        began = time.monotonic()
        with _noting(soak, "a round") as failures:
            await soak.round(round_seconds)
        with _noting(soak, "a batch through restarts"):
            restarts.round(soak.alone[PINNED])
        for name in islice(names, per_round):
            with _noting(soak, f"the flood of {name}"):
                floods.run(name, flood_seconds)
        longest = max(longest, time.monotonic() - began)
        if failures and (len(soak.rests) < 2 or soak.server.process.poll() is not None):
            break
        rest = ", ".join(f"{name} {value:.0f}" for name, value in soak.rests[-1]._asdict().items())
        problems = soak.tally.violations.total()
        print(f"{time.monotonic() - started:5.0f} s: {rest}, violations {problems}", flush=True)
    with _noting(soak, "stopping under a flood"):
        floods.stop_under_flood()
    await soak.close()
    return time.monotonic() - started


@contextmanager
def _noting(soak, what):
    """Counts an exception as a violation, and adds it to the list that it yields."""
    failures = []
    try:
        yield failures
    except Exception as error:
        traceback.print_exc()
        failures.append(error)
        soak.tally.violations[f"{what} failed: {error!r}"[:300]] += 1


def _settled(soak):
    """Allocators and caches fill during the first quarter."""
    return soak.rests[len(soak.rests) // 4]


def _problems(soak, restarts):
    problems = [f"{count} x {what}" for what, count in soak.tally.violations.most_common()]
    growth = zip(Rest._fields, _settled(soak), soak.rests[-1], _ALLOWED_GROWTH, strict=True)
    for name, before, after, allowed in growth:
        if after > before + allowed:
            problems.append(f"{name} grew from {before:.0f} to {after:.0f}")
    if not soak.kills:
        problems.append("no worker was killed, so that fault went untested")
    problems += [f"none of these: {what}" for what, count in restarts.counts.items() if not count]
    if soak.server.metric("corral_worker_crashes_total") > soak.kills:
        problems.append("a worker died that was not killed")
    if "Traceback" in soak.server.log:
        problems.append("the server logged a traceback")
    return problems


def _summary(soak, restarts, seconds, clients):
    tally, server = soak.tally, soak.server
    yield "Duration", f"{seconds / 60:.1f} minutes, {len(soak.rests)} rounds, {clients} clients"
    yield "Complete replies", ", ".join(f"{n:,} from {model}" for model, n in tally.served.items())
    for (action, outcome), count in sorted(tally.outcomes.items()):
        yield f"`{action}`: {outcome}", f"{count:,}"
    yield "Cancellations", f"{server.metric('corral_requests_total', outcome='cancelled'):,.0f}"
    yield "Workers killed", soak.kills
    yield "Endless replies that were paused and went on", soak.pauses
    yield "Lines that batches answered in the storms", f"{soak.batch_lines:,}"
    yield from restarts.counts.items()
    yield from soak.changes.counts.items()
    for label, name in _SERVER_FIGURES.items():
        yield label, f"{server.metric(name):,.0f}"
    for name, count in soak.audited.items():
        yield f"`{name}` compared with usage", f"{count:,} of {server.metric(name):,.0f}"
    for name, before, after in zip(Rest._fields, _settled(soak), soak.rests[-1], strict=True):
        yield f"{name.replace('_', ' ').capitalize()}, warm and last", f"{before:.0f}, {after:.0f}"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.clients < 4 or not arguments.minutes > 0:
        parser.error("it takes at least 4 clients, and some time")
    with (
        tempfile.TemporaryDirectory() as folder,
        published_hub(folder) as hub,
        serve(
            models := _models(folder),
            key=ADMIN_KEY,
            server={"api_keys": KEYS, "admin_key": ADMIN_KEY, "state_dir": Path(folder, "state")},
            pool={"max_models": 2},
            limits={"reader_buffer": "256KB"},
            hub={"endpoint": hub.url, "cache_dir": str(Path(folder, "cache"))},
        ) as server,
    ):
        soak = Soak(server, hub, arguments.clients, arguments.seed)
        restarts = Restarts(folder, PINNED, models[PINNED])
        with flooded_server(folder) as flooded:
            floods = Floods(flooded)
            seconds = asyncio.run(_run(soak, floods, restarts, 60 * arguments.minutes))
            problems, flooded_log = list(floods.problems()), flooded.log
        print("", *floods.table(), "", "| Figure | Value |", "|---|---|", sep="\n")
        if floods.exit_seconds:
            print(f"| Exit after SIGTERM under the first flood | {floods.exit_seconds:.1f} s |")
        with _noting(soak, "the summary") as failures:
            for label, value in _summary(soak, restarts, seconds, arguments.clients):
                print(f"| {label} | {value} |")
        problems += map(str, soak.tally.violations) if failures else _problems(soak, restarts)
        if problems:
            log = Path("build/soak.log")
            log.parent.mkdir(exist_ok=True)
            log.write_text(f"{server.log}\nThe flooded server:\n{flooded_log}")
            sys.exit("\n".join(["\nFAILED", *problems[:30], f"The server's log is in {log}."]))
    print("\nEvery check held.")


if __name__ == "__main__":
    main()
