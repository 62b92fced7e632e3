"""What a check found."""

from typing import Literal

from msgspec import Struct


class Verdict(Struct, frozen=True):
    status: Literal["passed", "failed", "skipped"]
    detail: str


def judged(holds: bool, measured: str, advice: str) -> Verdict:
    """`advice` is added only to a failure."""
    return Verdict("passed", measured) if holds else Verdict("failed", f"{measured} {advice}")
