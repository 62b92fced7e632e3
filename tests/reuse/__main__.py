"""`make search-reuse`: the judge of `test_reuse.py`, on fresh seeds."""

import argparse
import random
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

from tests.reuse.judge import judge
from tests.reuse.scenario import MODELS, SIZES, Scenario


def _fresh(minutes, models, sizes):
    deadline = time.monotonic() + 60 * minutes
    while time.monotonic() < deadline:
        yield Scenario(random.choice(models), random.choice(sizes), random.randrange(10**9))


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.reuse", description=__doc__)
    parser.add_argument("scenarios", nargs="*", type=Scenario.parse, help="repeat these instead")
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--device", help="a name from `corral devices`")
    arguments = parser.parse_args()
    fresh = _fresh(arguments.minutes, arguments.models, arguments.sizes)
    counts, rounding, failed = Counter(), Counter(), []
    with tempfile.TemporaryDirectory() as models:
        for scenario in arguments.scenarios or fresh:
            # First, in case llama.cpp aborts.
            print(scenario, end=" ", flush=True)
            counts["scenarios"] += 1
            try:
                verdict = judge(scenario, Path(models), arguments.device)
            except Exception:
                faults = [traceback.format_exc()]
            else:
                faults = verdict.faults
                counts += verdict.counts
                rounding |= {verdict.precision: verdict.rounding}
                print(f"{verdict.precision} {verdict.rounding:.2g}", end=" ")
            print("FAILED" if faults else "passed", *faults, sep="\n  ", flush=True)
            failed += [str(scenario)] * bool(faults)
    print(*(f"{name}: {count:,}" for name, count in sorted(counts.items())), sep="\n")
    print(*(f"largest rounding in {kind}: {most:.2g}" for kind, most in rounding.items()), sep="\n")
    return f"To repeat: python -m tests.reuse {' '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
