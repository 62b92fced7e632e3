"""Judges turns on fresh seeds for a given time, and prints each one that fails."""

import argparse
import secrets
import sys
import time
import traceback

from tests.chat.turns.judge import Judge, draw, subjects


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=15)
    parser.add_argument("--only", default="", help="a part of a template's name")
    arguments = parser.parse_args()
    chosen = [subject for subject in subjects(is_thorough=True) if arguments.only in subject[0]]
    judged = failed = 0
    for subject in chosen:
        judge = Judge(*subject)
        end = time.monotonic() + arguments.minutes * 60 / len(chosen)
        while time.monotonic() < end:
            seed = secrets.token_hex(4)
            judged += 1
            try:
                judge.check(draw(seed))
            except Exception as error:
                failed += 1
                print(f"Judge{subject}.check(draw({seed!r}))", flush=True)
                print(*traceback.format_exception_only(error), flush=True)
    print(f"{failed} of {judged} turns failed, under {len(chosen)} templates and vocabularies.")
    sys.exit(bool(failed))


main()
