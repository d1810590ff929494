"""python -m benchmarks.failure_modes [PART_OF_A_NAME ...]

Prints a line for each scenario, and exits with 1 if one has lost or doubled anything.
"""

import argparse
import sys

from benchmarks.failure_modes import agents, overload, services

SCENARIOS = [*agents.SCENARIOS, *overload.SCENARIOS, *services.SCENARIOS]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="run only the scenarios whose names contain one")
    parser.add_argument("--list", action="store_true", help="describe the scenarios, and run none")
    args = parser.parse_args()
    scenarios = [
        scenario
        for scenario in SCENARIOS
        if any(each in scenario.__name__ for each in args.names or [""])
    ]
    if not scenarios:
        parser.error("no scenario has such a name; see --list")
    if args.list:
        return print(
            *(f"{scenario.__name__}\n    {scenario.__doc__}" for scenario in scenarios), sep="\n"
        )
    line = "{:38} {:>8} {:>9} {:>5} {:>7}  {}".format
    print(line("scenario", "accepted", "succeeded", "lost", "doubled", ""))
    went_wrong = False
    for scenario in scenarios:
        tally = scenario()
        print(line(scenario.__name__, *tally), flush=True)
        went_wrong |= bool(tally.lost or tally.doubled)
    return int(went_wrong)


if __name__ == "__main__":
    sys.exit(main())
