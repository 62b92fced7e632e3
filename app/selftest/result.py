"""The result of one check."""

from typing import Literal

from msgspec import Struct


class CheckResult(Struct, frozen=True):
    """Whether a check passed, with a sentence that says what it measured."""

    status: Literal["passed", "failed", "skipped"]
    detail: str


def passed_if(holds: bool, measured: str, advice: str) -> CheckResult:
    """Pass if the condition holds. Otherwise fail, and add the advice to what was measured."""
    return (
        CheckResult("passed", measured) if holds else CheckResult("failed", f"{measured} {advice}")
    )
