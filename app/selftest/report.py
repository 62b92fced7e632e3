"""What `corral selftest` prints. It is meant to be posted in public."""

import os
import platform
import textwrap
from collections.abc import Mapping
from contextlib import suppress
from importlib import metadata
from typing import Literal

import msgspec
from msgspec import Struct

from app import __version__
from app.core.devices import BuildInfo, Device, format_size
from app.pool.hardware.host import processor
from app.selftest.rates import STREAMS, Rates

# The variables that change which devices and kernels llama.cpp uses.
_PREFIXES, _SUFFIXES = ("GGML_", "HSA_OVERRIDE_"), ("_VISIBLE_DEVICES",)
_WIDTH = 100


class CheckResult(Struct, frozen=True):
    """Whether a check passed, with a sentence that says what it measured."""

    status: Literal["passed", "failed", "skipped"]
    detail: str


def passed_if(holds: bool, measured: str, advice: str) -> CheckResult:
    """Pass if the condition holds. Otherwise fail, and add the advice to what was measured."""
    return (
        CheckResult("passed", measured) if holds else CheckResult("failed", f"{measured} {advice}")
    )


class Report(Struct, kw_only=True):
    """The results of the checks, with a description of the machine that they ran on."""

    passed: bool
    device: str
    checks: dict[str, CheckResult]
    # None if the model did not run.
    tokens_per_second: Rates | None
    seconds: float
    system: dict[str, str]
    devices: list[Device]
    warnings: list[str]
    # The end of the server's log, if a check failed.
    log: list[str]

    def without(self, private: Mapping[str, str]) -> "Report":
        """Return a copy with each key of `private` replaced by its value, in every string."""

        def scrub(value: object) -> object:
            if isinstance(value, dict):
                return {key: scrub(item) for key, item in value.items()}
            if isinstance(value, list):
                return list(map(scrub, value))
            if isinstance(value, str):
                for secret, stand_in in private.items():
                    value = value.replace(secret, stand_in)
            return value

        return msgspec.convert(scrub(msgspec.to_builtins(self)), Report)

    def text(self) -> str:
        facts = [*self.system.items(), *((d.name, _describe(d)) for d in self.devices)]
        checks = [(f"{v.status:<8} {name}", v.detail) for name, v in self.checks.items()]
        sections = [_columns(facts), _columns(checks)]
        if rates := self.tokens_per_second:
            sections.append(
                f"Tokens per second on the small test model: prefill {rates.prefill:,.0f}, decode "
                f"{rates.decode:,.0f} alone and {rates.batched_decode:,.0f} in {STREAMS} streams."
            )
        sections += (f"warning: {warning}" for warning in self.warnings)
        if self.log:
            sections.append("\n".join(["The server's log ends:", *self.log]))
        outcome = "passed" if self.passed else "FAILED"
        return "\n\n".join([*sections, f"{self.device} {outcome} in {self.seconds:.0f} s."])


def describe_system(build: BuildInfo) -> dict[str, str]:
    variables = [
        f"{name}={value}"
        for name, value in sorted(os.environ.items())
        if name.startswith(_PREFIXES) or name.endswith(_SUFFIXES)
    ]
    facts = {
        "corral": __version__,
        "llama.cpp": f"{build.llama_cpp}, built for {', '.join(build.backends)}",
        "python": f"{platform.python_version()}, numpy {metadata.version('numpy')}",
        "system": platform.platform(),
        "processor": processor(),
        "nvidia driver": _nvidia_driver(),
        "variables": " ".join(variables),
    }
    return {name: text for name, text in facts.items() if text}


def _nvidia_driver() -> str:
    import pynvml

    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        return str(pynvml.nvmlSystemGetDriverVersion())
    return ""


def _describe(device: Device) -> str:
    free, total = map(format_size, (device.free_bytes, device.total_bytes))
    return f"{device.description}; {free} free of {total}"


def _columns(rows: list[tuple[str, str]]) -> str:
    margin = max(len(label) for label, _ in rows) + 2
    return "\n".join(
        textwrap.fill(
            text, _WIDTH, initial_indent=label.ljust(margin), subsequent_indent=" " * margin
        )
        for label, text in rows
    )
