"""Run tasks under faults, and say what was lost, doubled, paid for twice or misreported."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import uvloop

from benchmarks.proof import checker
from benchmarks.proof.run import run
from benchmarks.proof.stories import EVEN_MIX, MIX


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.proof", description=__doc__)
    parser.add_argument("--tasks", type=int, help="1,000,000; a fifth of that on PostgreSQL")
    parser.add_argument("--faults", type=int, help="one for every thousand tasks")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--postgres", action="store_true", help="with a failover to a standby")
    parser.add_argument("--even", action="store_true", help="as many tasks of each kind")
    parser.add_argument("--keep", type=Path, help="a new folder for the ledgers, logs and data")
    options = parser.parse_args()
    tasks = options.tasks
    if tasks is None:
        tasks = 200_000 if options.postgres else 1_000_000
    faults = tasks // 1000 if options.faults is None else options.faults
    if tasks < 1 or faults < 0:
        parser.error("--tasks must be at least 1, and --faults at least 0")
    if options.keep and options.keep.exists():
        parser.error(f"{options.keep} exists already")

    began = time.monotonic()
    with tempfile.TemporaryDirectory() as temporary:
        folder = (options.keep or Path(temporary)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        mix = EVEN_MIX if options.even else MIX
        how = {"on_postgres": options.postgres, "keep": bool(options.keep)}
        uvloop.run(run(folder, tasks, faults, options.seed, mix=mix, **how))
        report = checker.check(folder)
    journal = "PostgreSQL" if options.postgres else "SQLite"
    print(f"\n{report}\n\nseed {options.seed}, {journal}, {time.monotonic() - began:,.0f} s")
    return report.violations.total() > 0


if __name__ == "__main__":
    sys.exit(main())
