"""What a check found."""

from typing import Literal

from msgspec import Struct


class CheckResult(Struct, frozen=True):
    status: Literal["passed", "failed", "skipped"]
    detail: str


def passed_if(holds: bool, measured: str, advice: str) -> CheckResult:
    """`advice` is added only to a failure."""
    return (
        CheckResult("passed", measured) if holds else CheckResult("failed", f"{measured} {advice}")
    )
