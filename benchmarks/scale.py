"""What ten times the usual size costs the services, and what a refusal costs. Linux only.

python -m benchmarks.scale [DIRECTION ...]

It counts the CPU time of the registry and the router, which other load on the machine changes
little. Each size gets fresh processes, so that each has its own peak of memory.
"""

import argparse
import itertools
import sys

from benchmarks import oversized
from benchmarks.sizes import DIRECTIONS, Stage

FACTOR = 10
# CPU time is counted in ticks, and a larger job fits the processor's caches less well.
TOLERANCE = 1.25
# A small job fits in memory that the allocator holds already, and so seems to add next to none.
LEAST_MIB = 5


def cost_of(job, size, min_cpu_sec):
    """The CPU seconds of one job, and the most MiB that it adds."""
    with Stage() as stage:
        job(stage, 1)  # so that what is loaded once is not counted
        began, at_rest = stage.cpu_sec(), stage.reset_peak_mib()
        for count in itertools.count(1):
            job(stage, size)
            if (used := stage.cpu_sec() - began) >= min_cpu_sec:
                return used / count, max(stage.memory_mib("VmHWM") - at_rest, LEAST_MIB)


def print_growth(names, min_cpu_sec):
    """Returns whether every cost grew no faster than its job."""
    print("| Direction | From | To | CPU, ms | Ratio | MiB added | Ratio | In step |")
    print("|---|--:|--:|--:|--:|--:|--:|---|")
    verdicts = []
    for name in names:
        job, size, unit = DIRECTIONS[name]
        cpu, peak = cost_of(job, size, min_cpu_sec)
        more_cpu, higher_peak = cost_of(job, FACTOR * size, min_cpu_sec)
        verdicts.append(max(more_cpu / cpu, higher_peak / peak) <= FACTOR * TOLERANCE)
        print(
            f"| {name} | {size:,} {unit} | {FACTOR * size:,} "
            f"| {1000 * cpu:,.0f} to {1000 * more_cpu:,.0f} | {more_cpu / cpu:.1f} "
            f"| {peak:.0f} to {higher_peak:.0f} | {higher_peak / peak:.1f} "
            f"| {'yes' if verdicts[-1] else 'no'} |",
            flush=True,
        )
    return all(verdicts)


def print_refusals():
    """Returns whether each was refused as it should be."""
    print("| Sent | Answer | CPU, ms | Peak MiB added |\n|---|---|--:|--:|")
    verdicts = []
    with Stage() as stage:
        stage.cap_memory()
        for name, (send, expected) in oversized.CASES.items():
            began, before = stage.settled_cpu_sec(), stage.reset_peak_mib()
            answer = send(stage)
            used, added = stage.settled_cpu_sec() - began, stage.memory_mib("VmHWM") - before
            verdicts.append(answer == expected)
            print(f"| {name} | `{answer}` | {1000 * used:,.0f} | {max(added, 0):.0f} |", flush=True)
    return all(verdicts)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    known = [*DIRECTIONS, "refusals"]
    parser.add_argument("names", nargs="*", metavar="DIRECTION", help=f"of {', '.join(known)}")
    parser.add_argument("--cpu-sec", type=float, default=2, help="to repeat each job for")
    options = parser.parse_args()
    if unknown := set(options.names) - set(known):
        parser.error(f"there is no direction {', '.join(unknown)}")
    names, is_good = options.names or known, True
    if directions := [name for name in names if name in DIRECTIONS]:
        is_good &= print_growth(directions, options.cpu_sec)
        print()
    if "refusals" in names:
        is_good &= print_refusals()
    return not is_good


if __name__ == "__main__":
    sys.exit(main())
