"""Chooses the device, runs every check on it, and gathers the report."""

import tempfile
from collections.abc import Awaitable, Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from time import perf_counter

from app.bench.http import BenchError
from app.config.model import ModelSettings
from app.config.settings import PoolSettings
from app.core.devices import HOST, Device
from app.core.errors import ConfigError
from app.pool.hardware.devices import Devices
from app.pool.placement.layout import usable_gpus
from app.selftest import computation, memory
from app.selftest.rates import Rates, measure_rates
from app.selftest.report import CheckResult, Report, describe_system
from app.selftest.server import ServerUnderTest

CHECKS: dict[str, Callable[[ServerUnderTest], Awaitable[CheckResult]]] = {
    "load": memory.load,
    "projection": memory.projection,
    "logits": computation.logits,
    "batching": computation.batching,
    "shared_prefix": computation.shared_prefix,
    "spill": computation.spill,
    "vram_gauge": memory.vram_gauge,
    "window": partial(computation.reuse, "window"),
    "hybrid": partial(computation.reuse, "hybrid"),
}
_LOG_LINES = 20


async def run_selftest(
    pool: PoolSettings, wanted: str | None, starting: Callable[[str], None]
) -> Report:
    started = perf_counter()
    found = Devices(pool)
    await found.discover()
    assert found.build
    devices = found.list()
    device = choose_device(devices, wanted, found.missing)
    with tempfile.TemporaryDirectory(prefix="corral-selftest-") as folder:
        server = ServerUnderTest(Path(folder), device, pool)
        with closing(server.process):
            checks, rates = await _run_checks(server, starting)
            log = server.log()
    passed = all(result.status != "failed" for result in checks.values())
    report = Report(
        passed=passed,
        device=device,
        checks=checks,
        tokens_per_second=rates,
        seconds=round(perf_counter() - started, 1),
        system=describe_system(found.build),
        devices=devices,
        warnings=found.missing,
        log=[] if passed else log[-_LOG_LINES:],
    )
    private = {folder: "TMPDIR", f"{Path.home()}/": "~/"}
    return report.without(private | dict.fromkeys(pool.rpc_servers, "HOST:PORT"))


def choose_device(devices: Sequence[Device], wanted: str | None, missing: Sequence[str]) -> str:
    """`missing` says why some GPUs are not among the devices."""
    if wanted is None:
        return next(iter(usable_gpus(devices, ModelSettings(source="any.gguf"))), HOST)
    names = {d.name.lower(): d.name for d in devices if d.is_gpu or d.name == HOST}
    if wanted.lower() not in names:
        problem = f"--device {wanted} was not found. Choose from {', '.join(names.values())}."
        raise ConfigError(" ".join([problem, *missing]))
    return names[wanted.lower()]


async def run_check(name: str, server: ServerUnderTest) -> CheckResult:
    try:
        await server.process.healthy()
        return await CHECKS[name](server)
    except BenchError as error:
        return CheckResult("failed", error.message)


async def _run_checks(
    server: ServerUnderTest, starting: Callable[[str], None]
) -> tuple[dict[str, CheckResult], Rates | None]:
    checks = dict.fromkeys(CHECKS, CheckResult("skipped", "The model did not load on the device."))
    rates = None
    for name in CHECKS:
        starting(name)
        checks[name] = await run_check(name, server)
        if checks["load"].status == "failed":
            break
        # Rates are measured before the spill check, whose new worker would compile its kernels
        # again.
        if name == "shared_prefix":
            starting("rates")
            try:
                rates = await measure_rates(server)
            except BenchError as error:
                checks["rates"] = CheckResult("failed", error.message)
    return checks, rates
