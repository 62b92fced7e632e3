"""`make soak`: mixed traffic and faults against a real server on loopback, for a set time."""

import argparse
import asyncio
import sys
import tempfile
import time
from pathlib import Path

from tests.e2e.server import serve
from tests.fakes.tiny_models import write_tiny_model
from tests.soak.changes import hub_settings
from tests.soak.run import PINNED, Rest, Soak
from tests.soak.traffic import CONTEXT

# How far each figure may rise between the end of the warm-up and the end of the run.
_ALLOWED_GROWTH = Rest(front_megabytes=15, worker_megabytes=15, descriptors=2, processes=0)
_SERVER_FIGURES = {
    "Model loads": "corral_model_loads_total",
    "Evictions": "corral_model_evictions_total",
    "Crashes seen by the pool": "corral_worker_crashes_total",
    "Preemptions": "corral_preemptions_total",
}


def _models(folder):
    def tiny(kind):
        return str(write_tiny_model(Path(folder, f"{kind}.gguf"), kind))

    # Far fewer cells than the clients ask for together.
    cramped = {"context": CONTEXT, "cache_tokens": 2 * CONTEXT, "speculation": True}
    return {
        PINNED: {"source": tiny("plain"), "pinned": True, "preload": True, **cramped},
        "hybrid": {"source": tiny("hybrid"), **cramped},
        "embed": {"source": tiny("bert")},
    }


async def _run(soak, seconds):
    await soak.record_answers_alone()
    started = time.monotonic()
    while time.monotonic() - started < seconds or len(soak.rests) < 2:
        await soak.round(min(60, seconds / 2))
        rest = ", ".join(f"{name} {value:.0f}" for name, value in soak.rests[-1]._asdict().items())
        problems = soak.tally.violations.total()
        print(f"{time.monotonic() - started:5.0f} s: {rest}, violations {problems}", flush=True)
    await soak.close()
    return time.monotonic() - started


def _settled(soak):
    """Allocators and caches fill during the first quarter."""
    return soak.rests[len(soak.rests) // 4]


def _problems(soak):
    problems = [f"{count} x {what}" for what, count in soak.tally.violations.most_common()]
    growth = zip(Rest._fields, _settled(soak), soak.rests[-1], _ALLOWED_GROWTH, strict=True)
    for name, before, after, allowed in growth:
        if after > before + allowed:
            problems.append(f"{name} grew from {before:.0f} to {after:.0f}")
    if not soak.kills:
        problems.append("no worker was killed, so that fault went untested")
    if soak.server.metric("corral_worker_crashes_total") > soak.kills:
        problems.append("a worker died that was not killed")
    if "Traceback" in soak.server.log:
        problems.append("the server logged a traceback")
    return problems


def _summary(soak, seconds, clients):
    tally, server = soak.tally, soak.server
    yield "Duration", f"{seconds / 60:.1f} minutes, {len(soak.rests)} rounds, {clients} clients"
    yield "Complete replies", ", ".join(f"{n:,} from {model}" for model, n in tally.served.items())
    for (action, outcome), count in sorted(tally.outcomes.items()):
        yield f"`{action}`: {outcome}", f"{count:,}"
    yield "Cancellations", f"{server.metric('corral_requests_total', outcome='cancelled'):,.0f}"
    yield "Workers killed", soak.kills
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
        hub_settings(folder) as hub,
        serve(
            _models(folder), pool={"max_models": 2}, limits={"reader_buffer": "256KB"}, hub=hub
        ) as server,
    ):
        soak = Soak(server, arguments.clients, arguments.seed)
        seconds = asyncio.run(_run(soak, 60 * arguments.minutes))
        print("\n| Figure | Value |\n|---|---|")
        for label, value in _summary(soak, seconds, arguments.clients):
            print(f"| {label} | {value} |")
        if problems := _problems(soak):
            log = Path("build/soak.log")
            log.parent.mkdir(exist_ok=True)
            log.write_text(server.log)
            sys.exit("\n".join(["\nFAILED", *problems[:30], f"The server's log is in {log}."]))
    print("\nEvery check held.")


if __name__ == "__main__":
    main()
